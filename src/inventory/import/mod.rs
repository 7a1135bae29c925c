//! Other tools' node lists, turned into nodes and then into an inventory file.

mod ansible;
mod field;
mod hosts;
mod json;
pub(super) mod pods;
mod sources;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use serde::{Deserialize, Serialize};

use crate::model::{FleetName, Host, Invalid, NodeName, Role, Zone, keyword, range, text};

pub use field::Field;

keyword!(Format {
    Knife = "knife",
    Ansible = "ansible",
    Gcloud = "gcloud",
    Aws = "aws",
    Consul = "consul",
    Hosts = "hosts",
    Pods = "pods",
});

/// Where to find what is not in a format's usual places.
#[derive(Debug, Clone, Default)]
pub struct Mapping {
    pub zone: Option<Field>,
    pub role: Option<Field>,
    pub host: Option<Field>,
}

/// A node as another tool knows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub name: NodeName,
    pub zone: Option<Zone>,
    pub role: Option<Role>,
    pub host: Option<Host>,
    pub port: Option<u16>,
    pub user: Option<Host>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<pods::Pod>,
}

pub struct Findings {
    pub nodes: Vec<Found>,
    /// Instances left out because they are not running.
    pub dead: usize,
    /// Entries that could not be made nodes. Only discovery goes on without them.
    pub unusable: usize,
    /// Some nodes have zones, and those of others could not be looked up.
    pub lacks_zones: bool,
    /// What the input says that the nodes do not.
    pub warnings: Vec<String>,
}

/// One entry of another tool's list.
struct Record {
    name: String,
    alive: bool,
    data: serde_json::Value,
}

/// Turns records into nodes as they are read.
struct Collector<'a> {
    source: &'a sources::Source,
    mapping: &'a Mapping,
    nodes: BTreeMap<NodeName, Found>,
    dead: usize,
    /// `None` if one is an error.
    unusable: Option<usize>,
    /// Each warning, and the nodes that it is about.
    warnings: BTreeMap<String, BTreeSet<String>>,
}

impl Collector<'_> {
    fn warn(&mut self, warning: String) {
        self.warnings.entry(warning).or_default();
    }

    /// A sign that nodes are missing, which somebody who has edited a file for `import` may have meant.
    fn warn_of_a_gap(&mut self, warning: String) {
        self.unusable.iter_mut().for_each(|count| *count += 1);
        self.warn(warning);
    }

    fn warn_of(&mut self, node: &str, warning: String) {
        self.warnings.entry(warning).or_default().insert(node.into());
    }

    /// Whether anything is looked up under this key.
    fn reads(&self, key: &str) -> bool {
        let (source, Mapping { zone, role, host }) = (self.source, self.mapping);
        [source.zone, source.role, source.host, source.port, source.user].concat().contains(&key)
            || [zone, role, host]
                .iter()
                .any(|field| matches!(field, Some(Field::Path(path)) if path.eq_ignore_ascii_case(key)))
    }

    /// Where one bad entry must not hide the others, it is only counted and told of.
    fn unless_tolerated(&mut self, added: Result<(), Invalid>) -> Result<(), Invalid> {
        let (Err(Invalid(why)), Some(count)) = (&added, &mut self.unusable) else { return added };
        *count += 1;
        self.warn(format!("left out: {why}"));
        Ok(())
    }

    /// Objects if `answer` has a token for its next page under `key`.
    fn unless_last_page(&mut self, answer: json::Json, key: &str) -> Result<(), Invalid> {
        match answer.get(key)?.map(json::Json::tree).transpose()? {
            Some(serde_json::Value::String(token)) if !token.is_empty() => self.unless_tolerated(Err(
                Invalid(format!("the answer is only one page, since it has a `{key}`; ask for all")),
            )),
            _ => Ok(()),
        }
    }

    fn add(&mut self, record: Record) -> Result<(), Invalid> {
        match self.node_of(record) {
            Ok(None) => self.dead += 1,
            // Neither may be left out, since either may be the one that was meant.
            Ok(Some(found)) => {
                if self.nodes.insert(found.name.clone(), found.clone()).is_some_and(|other| other != found) {
                    return Err(Invalid(format!("two different nodes are both named {}", found.name)));
                }
            }
            Err(why) => self.unless_tolerated(Err(why))?,
        }
        if self.nodes.len() > range::MOST_NODES {
            return Err(Invalid(format!("more than {} nodes", range::MOST_NODES)));
        }
        Ok(())
    }

    fn node_of(&mut self, record: Record) -> Result<Option<Found>, Invalid> {
        if !record.alive {
            return Ok(None);
        }
        let (source, mapping) = (self.source, self.mapping);
        let usual = |paths: &[&str]| paths.iter().find_map(|path| field::at(&record.data, path));
        let mut pick = |what: &str, named: &Option<Field>, paths: &[&str]| {
            let Some(field) = named else { return usual(paths) };
            let value = field.pick(&record.name, &record.data);
            if value.is_none() {
                self.warn_of(&record.name, format!("no {what} is found at {field}"));
            }
            value
        };
        // Clouds give a zone as the last part of a URL.
        let zone = pick("zone", &mapping.zone, source.zone)
            .map(|zone| zone.rsplit('/').next().unwrap_or_default().to_owned());
        let role = pick("role", &mapping.role, source.role);
        let host = pick("host", &mapping.host, source.host).filter(|host| *host != record.name);
        let found = (|| {
            Ok(Found {
                name: record.name.parse()?,
                zone: parsed(zone)?,
                role: parsed(role)?,
                host: parsed(host)?,
                port: parsed(usual(source.port))
                    .map_err(|_| Invalid("its port is not a whole number up to 65535".into()))?,
                user: parsed(usual(source.user))?,
                pod: source.lists_pods.then(|| pods::Pod::of(&record.data)).transpose()?,
            })
        })()
        .map_err(|Invalid(why)| Invalid(format!("the node {:?}: {why}", record.name)))?;
        Ok(Some(found))
    }
}

/// A `tolerant` reading leaves a bad entry out, and warns of it.
pub fn find(format: Format, input: &str, mapping: &Mapping, tolerant: bool) -> Result<Findings, Invalid> {
    let source = &sources::of(format);
    let unexpected = |why: &str| Invalid(format!("{why}; expected {}", source.expected));
    let input = text::without_bom(input);
    if input.trim().is_empty() {
        return Err(unexpected("the input is empty"));
    }
    let mut collector = Collector {
        source,
        mapping,
        nodes: BTreeMap::new(),
        dead: 0,
        unusable: tolerant.then_some(0),
        warnings: BTreeMap::new(),
    };
    (source.read)(input, &mut collector).map_err(|Invalid(why)| unexpected(&why))?;
    let Collector { nodes, dead, unusable, warnings, .. } = collector;
    if nodes.is_empty() {
        return Err(unexpected(&format!("no running node is listed ({dead} dead)")));
    }
    let warning = |(warning, about): (String, BTreeSet<String>)| match about.len() {
        0 => warning,
        all if all == nodes.len() => format!("every node: {warning}"),
        _ => format!("{}: {warning}", range::fold(about)),
    };
    let warnings = warnings.into_iter().map(warning).collect();
    Ok(Findings {
        nodes: nodes.into_values().collect(),
        dead,
        unusable: unusable.unwrap_or(0),
        lacks_zones: false,
        warnings,
    })
}

fn parsed<T: std::str::FromStr<Err: std::fmt::Display>>(text: Option<String>) -> Result<Option<T>, Invalid> {
    text.map(|text| text.parse().map_err(|error: T::Err| Invalid(error.to_string()))).transpose()
}

/// The text of an inventory.
pub fn write(format: Format, findings: &Findings, name: &FleetName) -> Result<String, Invalid> {
    let zoneless: Vec<_> =
        findings.nodes.iter().filter(|node| node.zone.is_none()).map(|node| &node.name).collect();
    if !zoneless.is_empty() {
        return Err(Invalid(format!(
            "no zone found for {}; say where it is with --zone-from PATH, --zone-from '/PATTERN/' or --zone-from =ZONE",
            range::fold(zoneless)
        )));
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for node in &findings.nodes {
        alike
            .entry((
                &node.zone,
                &node.role,
                &node.host,
                node.port,
                &node.user,
                node.pod.as_ref().map(pods::Pod::exec),
            ))
            .or_default()
            .push(&node.name);
    }
    let (via, sudo) = if format == Format::Pods { ("exec", "") } else { ("ssh", "sudo = true\n") };
    let mut out = format!(
        "name = \"{name}\"\n\n[defaults]\nvia = \"{via}\"\nsocket = \"/run/haproxy/admin.sock\"\n{sudo}\
         # master_socket = \"/run/haproxy-master.sock\"\n"
    );
    // Names hold no quote or backslash, so they need no escaping.
    for ((zone, role, host, port, user, exec), names) in alike {
        let _ = write!(out, "\n[[nodes]]\nname = \"{}\"\n", range::fold(names));
        let texts = [
            ("zone", zone.as_ref().map(AsRef::<str>::as_ref)),
            ("role", role.as_ref().map(AsRef::as_ref)),
            ("host", host.as_ref().map(AsRef::as_ref)),
            ("user", user.as_ref().map(AsRef::as_ref)),
        ];
        out.extend(texts.iter().filter_map(|(key, value)| Some(format!("{key} = \"{}\"\n", (*value)?))));
        out.extend(port.map(|port| format!("port = {port}\n")));
        out.extend(exec.map(|exec| format!("exec = {exec}\n")));
    }
    Ok(out)
}
