//! Validated names. Holding one proves that it is safe in a runtime command or a file name.

use std::{fmt, str::FromStr, sync::Arc};

use super::{Invalid, serde_as_text};

const LONGEST: usize = 253;

macro_rules! name {
    ($(#[$meta:meta])* $name:ident, $what:literal, $marks:literal, first: $first:literal) => {
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl FromStr for $name {
            type Err = Invalid;
            fn from_str(text: &str) -> Result<Self, Invalid> {
                check(text, $what, $marks, $first).map(|()| Self(text.into()))
            }
        }
        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
        serde_as_text!($name);
    };
}

fn check(text: &str, what: &str, marks: &str, first_marks: &str) -> Result<(), Invalid> {
    let allowed = |c: char, marks: &str| c.is_ascii_alphanumeric() || marks.contains(c);
    let problem = match text.chars().next() {
        None => return Err(Invalid(format!("the {what} is empty"))),
        Some(_) if text.len() > LONGEST => {
            return Err(Invalid(format!("a {what} has at most {LONGEST} characters")));
        }
        Some(_) if !text.chars().all(|c| allowed(c, marks)) => {
            format!("use only letters, digits and {marks}")
        }
        Some(first) if !allowed(first, first_marks) => format!("it cannot begin with {first:?}"),
        Some(_) => return Ok(()),
    };
    Err(Invalid(format!("{text:?} is not a valid {what}: {problem}")))
}

name!(
    /// The inventory's `name`.
    FleetName, "fleet name", "_.-", first: ""
);
name!(
    /// The name of a change, such as a ticket number.
    ChangeId, "change id", "_.-", first: ""
);
name!(NodeName, "node name", "_.:-", first: "_");
name!(Zone, "zone", "_.:-", first: "_");
name!(Role, "role", "_.:-", first: "_");
name!(
    /// A host or user as `ssh` takes it. It never begins with `-`, so it is never an option.
    Host, "host or user name", "_.:@%-", first: "_:"
);
name!(
    /// A backend or frontend.
    ProxyName, "backend name", "_.:-", first: "_.:-"
);
name!(ServerName, "server name", "_.:-", first: "_.:-");

impl ChangeId {
    /// The standing change that steps join when none is named.
    pub fn adhoc() -> Self {
        Self("adhoc".into())
    }

    pub fn is_adhoc(&self) -> bool {
        &*self.0 == "adhoc"
    }
}

impl Default for Role {
    fn default() -> Self {
        Self("default".into())
    }
}

impl Default for Zone {
    fn default() -> Self {
        Self("default".into())
    }
}

impl From<&NodeName> for Host {
    fn from(name: &NodeName) -> Self {
        Self(name.0.clone())
    }
}

/// One server of one backend.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId {
    pub backend: ProxyName,
    pub server: ServerName,
}

impl RowId {
    /// Sorts before every row of the backend.
    pub fn first_of(backend: &ProxyName) -> Self {
        Self { backend: backend.clone(), server: ServerName("".into()) }
    }

    pub fn new(backend: &str, server: &str) -> Result<Self, Invalid> {
        Ok(Self { backend: backend.parse()?, server: server.parse()? })
    }
}

impl FromStr for RowId {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (backend, server) =
            text.split_once('/').ok_or_else(|| Invalid(format!("{text:?} is not BACKEND/SERVER")))?;
        Self::new(backend, server)
    }
}

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.backend, self.server)
    }
}

serde_as_text!(RowId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_haproxy_would_interpret_is_not_a_name() {
        for bad in ["a;b", "a b", "#3", "a\\", "a<<", "a\n", "", "é"] {
            assert!(bad.parse::<ServerName>().is_err(), "{bad:?}");
        }
        assert!("a.b:c_d-E".parse::<ServerName>().is_ok());
    }

    #[test]
    fn a_change_id_is_never_a_path_and_a_host_never_an_option() {
        for bad in ["..", "../x", "a/b", ".hidden", "-x"] {
            assert!(bad.parse::<ChangeId>().is_err(), "{bad:?}");
        }
        assert!("-oProxyCommand".parse::<Host>().is_err());
    }
}
