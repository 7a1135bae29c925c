//! What haproxy.cfg says about loading the state file.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

/// For `grep -E`: the lines that [`StateLoading::read`] needs. The others may hold secrets.
pub const RELEVANT_LINES: &str = r"^[[:space:]]*(defaults|frontend|backend|listen|\.if|\.endif|server-state-(file|base)|load-server-state-from-file)([[:space:]#]|$)";

/// Whether a backend reads the global state file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Loads {
    Yes,
    #[default]
    No,
    /// It hangs on an `.if` or a variable, or the backend is not in the text.
    Unknown,
}

#[derive(Debug, Default)]
pub struct StateLoading {
    /// `server-state-file`, under `server-state-base`.
    pub file: Option<PathBuf>,
    backends: HashMap<String, Loads>,
}

#[derive(Clone, Copy)]
enum Section<'a> {
    Defaults(Option<&'a str>),
    Backend(&'a str),
    Other,
}

impl StateLoading {
    /// `config` is every file's text, in the order that HAProxy reads them.
    pub fn read(config: &str) -> Self {
        let lines: Vec<_> =
            config.lines().filter_map(|line| shlex::split(line.split('#').next()?.trim())).collect();
        let (mut found, mut base) = (Self::default(), "");
        let (mut named_defaults, mut last_defaults) = (HashMap::new(), Loads::No);
        let (mut section, mut loads, mut conditions) = (Section::Other, Loads::No, 0_usize);
        for line in &lines {
            let words: Vec<_> = line.iter().map(String::as_str).collect();
            let parent = match words[..] {
                [.., "from", name] => Some(named_defaults.get(name).copied().unwrap_or(Loads::Unknown)),
                _ => None,
            };
            let sure = |loads| if conditions == 0 { loads } else { Loads::Unknown };
            match words[..] {
                [".if", ..] => conditions += 1,
                [".endif", ..] => conditions = conditions.saturating_sub(1),
                ["server-state-base", folder] => base = folder,
                ["server-state-file", file] => found.file = Some(file.into()),
                ["defaults", ..] => {
                    (section, loads) =
                        (Section::Defaults(words.get(1).copied()), sure(parent.unwrap_or_default()));
                }
                ["backend" | "listen", name, ..] => {
                    (section, loads) = (Section::Backend(name), parent.unwrap_or(last_defaults));
                }
                ["frontend", ..] => section = Section::Other,
                ["load-server-state-from-file", "global"] if loads == Loads::Yes => {}
                ["load-server-state-from-file", "global"] => loads = sure(Loads::Yes),
                ["load-server-state-from-file", "none" | "local"] => loads = sure(Loads::No),
                ["load-server-state-from-file", ..] => loads = Loads::Unknown,
                _ => {}
            }
            match section {
                Section::Defaults(name) => {
                    last_defaults = loads;
                    named_defaults.extend(name.map(|name| (name, loads)));
                }
                Section::Backend(name) => found.backends.extend([(name.into(), loads)]),
                Section::Other => {}
            }
        }
        found.file = found.file.map(|file| Path::new(base).join(file));
        found
    }

    pub fn of(&self, backend: &str) -> Loads {
        self.backends.get(backend).copied().unwrap_or(Loads::Unknown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_haproxy_can_work_out_is_unknown() {
        let config = StateLoading::read(
            "server-state-file 'a b' # c\nserver-state-base /run\ndefaults\n.if defined(X)\nload-server-state-from-file global\n\
             .endif\nbackend a\nbackend b\nload-server-state-from-file global\nbackend c\nload-server-state-from-file \"$HOW\"",
        );
        assert_eq!(config.file, Some("/run/a b".into()));
        assert_eq!(
            ["a", "b", "c", "d"].map(|name| config.of(name)),
            [Loads::Unknown, Loads::Yes, Loads::Unknown, Loads::Unknown]
        );
    }
}
