//! Reads an inventory file, and says where and why it is wrong.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
};

use toml::Spanned;

use super::{
    Approvals, Inventory, Notify, StoreSettings,
    import::Found,
    keys::{AdminSocket, File, NodeKeys},
    neighbours, placeholders,
};
use crate::model::{Hook, Host, Invalid, Node, NodeName, Socket, Via, range, text};

/// The name of a node that has neither a `name` nor a `host`.
const THIS_MACHINE: &str = "local";
const DEFAULT_SOCKET: &str = "/run/haproxy/admin.sock";
pub const LARGEST_INPUT: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{}:{line}: {cause}\n  {line} | {excerpt}", path.display())]
    Invalid { path: PathBuf, line: usize, excerpt: String, cause: String },
}

/// UTF-8 text of at most `limit` bytes.
pub fn read_text(input: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if input.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", limit >> 20)));
    }
    io::read_to_string(&bytes[..])
}

type Fault = (Range<usize>, String);

impl Inventory {
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        let text = std::fs::File::open(path).and_then(|file| read_text(file, LARGEST_INPUT));
        Self::parse(path, &text.map_err(|source| LoadError::Read { path: path.into(), source })?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self, LoadError> {
        let text = text::without_bom(text).replace("\r\n", "\n");
        build(path, &text).map_err(|(span, cause)| {
            let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
            let excerpt = text.lines().nth(line).unwrap_or_default().chars().take(120).collect();
            let (excerpt, cause) = neighbours::without_secrets(text.lines().take(line), excerpt, cause);
            LoadError::Invalid { path: path.into(), line: line + 1, excerpt, cause }
        })
    }

    /// Adds discovered nodes. One that the file lists too keeps the file's definition.
    pub fn with_discovered(mut self, found: &[Found]) -> Result<Self, Invalid> {
        for Found { name, zone, role, host, port, user, pod } in found {
            let keys = NodeKeys {
                zone: zone.clone(),
                role: role.clone(),
                port: *port,
                user: user.clone(),
                ..NodeKeys::default()
            };
            if !self.nodes.contains_key(name) {
                let node = resolve(name.clone(), host.clone(), &keys, &self.defaults, &self.path)?;
                let exec = node.exec.map(|exec| pod.iter().fold(exec, |exec, pod| pod.complete(exec)));
                let (ephemeral, pod) = (pod.is_some(), pod.as_ref().and_then(|it| it.id()));
                self.nodes.insert(name.clone(), Node { ephemeral, pod, exec, ..node });
            }
        }
        Ok(self)
    }
}

fn build(path: &Path, text: &str) -> Result<Inventory, Fault> {
    let mut file: File =
        toml::from_str(text).map_err(|e| (e.span().unwrap_or(0..0), with_hint(e.message())))?;
    check_sections(&file)?;
    let is_alone = file.nodes.len() == 1 && file.discovery.is_none();
    let has_zones = file.nodes.iter().any(|it| it.get_ref().zone.is_some()) || file.discovery.is_some();
    let mut nodes = BTreeMap::new();
    for entry in &file.nodes {
        let mut keys = entry.get_ref().clone();
        let name = match keys.name.as_ref().or(keys.host.as_ref()).or(file.defaults.host.as_ref()) {
            Some(name) => name.clone(),
            None if is_alone
                && matches!(
                    *keys.via.get_or_insert(file.defaults.via.unwrap_or(Via::Direct)),
                    Via::Direct | Via::Exec
                ) =>
            {
                if file.store.is_some() && file.name.is_none() {
                    let why = "other machines may use the same [store], so this inventory needs a `name` of its own";
                    return Err((entry.span(), why.into()));
                }
                Spanned::new(entry.span(), THIS_MACHINE.into())
            }
            None => {
                let hint = format!("if it was the only node so far, its name was \"{THIS_MACHINE}\"");
                return Err((entry.span(), format!("this node has no `name`; {hint}")));
            }
        };
        let (name, keys) = (&name, &keys);
        let at_name = |cause: String| (name.span(), cause);
        let names: Vec<NodeName> = expanded(name)?;
        // `-z` would pass over a node whose zone was forgotten.
        if has_zones && keys.zone.is_none() && file.defaults.zone.is_none() {
            return Err(at_name(format!("the node {} has no `zone`, and others have one", name.get_ref())));
        }
        if nodes.len() + names.len() > range::MOST_NODES {
            return Err(at_name(format!("the fleet goes past the limit of {} nodes", range::MOST_NODES)));
        }
        let hosts = match keys.host.as_ref().or(file.defaults.host.as_ref()) {
            Some(host) => match expanded::<Host>(host)? {
                hosts if hosts.len() == 1 || hosts.len() == names.len() => hosts,
                hosts => {
                    return Err((host.span(), format!("{} hosts for {} names", hosts.len(), names.len())));
                }
            },
            None => Vec::new(),
        };
        let mut hosts = hosts.into_iter().cycle();
        for name in names {
            let node =
                resolve(name.clone(), hosts.next(), keys, &file.defaults, path).map_err(|e| at_name(e.0))?;
            if nodes.insert(name.clone(), node).is_some() {
                return Err(at_name(format!("duplicate node: {name} is listed twice")));
            }
        }
    }
    if nodes.is_empty() && file.discovery.is_none() {
        return Err((0..0, "the inventory has neither [[nodes]] nor [discovery]".into()));
    }
    let mut store = file.store.map(Spanned::into_inner);
    let store_files = store.iter_mut().flat_map(|store| [&mut store.ca, &mut store.cert, &mut store.key]);
    let authorities = file
        .prometheus
        .iter_mut()
        .map(|it| &mut it.ca)
        .chain(file.alertmanager.iter_mut().map(|it| &mut it.ca));
    for named in store_files.chain(authorities).chain([&mut file.ssh.config]).flatten() {
        *named = beside(path, &*named);
    }
    if let Some(Notify { command, .. }) = &mut file.notify {
        *command =
            command.take().map(|it| it.placed(|program| beside(path, program).to_string_lossy().into()));
    }
    let named_by_file = || path.file_stem().unwrap_or_default().to_string_lossy().parse();
    let is_named_by_file = file.name.is_none();
    let name = file.name.map_or_else(named_by_file, Ok).map_err(|Invalid(why)| {
        (0..0, format!("the inventory has no `name`, and the file's name cannot stand for one: {why}"))
    })?;
    Ok(Inventory {
        path: path.into(),
        name,
        is_named_by_file,
        nodes,
        groups: file.groups,
        ssh: file.ssh,
        guards: file.guards,
        capacity: file.capacity,
        gates: file.gates,
        hooks: file.hooks.map(Spanned::into_inner).unwrap_or_default(),
        shutdown: file.shutdown,
        discovery: file.discovery.map(Spanned::into_inner),
        prometheus: file.prometheus,
        store,
        notify: file.notify,
        alertmanager: file.alertmanager,
        approvals: file.approvals.map(|it| Approvals { signers: beside(path, &it.signers), ..it }),
        lists_every_pod: false,
        has_left_out: false,
        lacks_zones: false,
        defaults: file.defaults,
    })
}

fn check_sections(file: &File) -> Result<(), Fault> {
    if let Some(name) = &file.defaults.name {
        return Err((name.span(), "[defaults] takes any node key but `name`".into()));
    }
    if let Some(hooks) = &file.hooks {
        for (out, back) in [
            (Hook::PauseConfig, Hook::ResumeConfig),
            (Hook::LeaveRotation, Hook::JoinRotation),
            (Hook::DisableAtBoot, Hook::EnableAtBoot),
        ] {
            if hooks.get_ref().own(out).is_some() && hooks.get_ref().own(back).is_none() {
                return Err((
                    hooks.span(),
                    format!("`{out}` needs `{back}`, or a restore could not undo it"),
                ));
            }
        }
    }
    if let Some(discovery) = file.discovery.as_ref().filter(|it| it.get_ref().command.is_empty()) {
        return Err((discovery.span(), "the discovery `command` is empty".into()));
    }
    if let Some(store) = &file.store {
        let StoreSettings { etcd, cert, key, .. } = store.get_ref();
        if etcd.is_empty()
            || !etcd.iter().all(|url| url.starts_with("http://") || url.starts_with("https://"))
        {
            return Err((store.span(), "`etcd` is a list of one or more http:// or https:// URLs".into()));
        }
        if cert.is_some() != key.is_some() {
            return Err((store.span(), "`cert` and `key` go together".into()));
        }
    }
    Ok(())
}

fn expanded<T: std::str::FromStr<Err = Invalid>>(list: &Spanned<String>) -> Result<Vec<T>, Fault> {
    let names =
        range::expand(list.get_ref()).and_then(|names| names.iter().map(|name| name.parse()).collect());
    names.map_err(|Invalid(cause)| (list.span(), cause))
}

fn resolve(
    name: NodeName,
    host: Option<Host>,
    keys: &NodeKeys,
    defaults: &NodeKeys,
    file: &Path,
) -> Result<Node, Invalid> {
    macro_rules! key {
        ($key:ident) => {
            keys.$key.clone().or_else(|| defaults.$key.clone())
        };
    }
    let via = key!(via).unwrap_or(Via::Ssh);
    // Paths on a direct node are on this machine, where "relative" can only mean "to this file".
    let place = |path: String| match via {
        Via::Direct => beside(file, &path).to_string_lossy().into_owned(),
        _ => path,
    };
    let place_socket = |socket| match socket {
        Socket::Unix(path) => Socket::Unix(place(path)),
        tcp => tcp,
    };
    let host = host.unwrap_or_else(|| Host::from(&name));
    let exec = match (via, key!(exec)) {
        (Via::Exec, Some(exec)) => {
            exec.words().iter().try_for_each(|word| placeholders::check(word))?;
            let exec = exec.map(|word| placeholders::fill(word, name.as_ref(), host.as_ref()));
            Some(exec.placed(|program| beside(file, program).to_string_lossy().into_owned()))
        }
        (Via::Exec, None) => {
            return Err(Invalid(format!("the node {name} has via = \"exec\" and no `exec`")));
        }
        // The default's `exec` may go unused, but not because `via` was forgotten.
        (_, Some(_)) if keys.exec.is_some() || keys.via.is_none() && defaults.via.is_none() => {
            return Err(Invalid(format!("the node {name} has `exec`, which needs via = \"exec\"")));
        }
        _ => None,
    };
    let socket = match key!(socket) {
        Some(AdminSocket::Own(socket)) => socket,
        Some(AdminSocket::Master) => key!(master_socket).ok_or_else(|| {
            Invalid(format!("the node {name} has socket = \"master\" and no `master_socket`"))
        })?,
        None => Socket::Unix(DEFAULT_SOCKET.into()),
    };
    Ok(Node {
        zone: key!(zone).unwrap_or_default(),
        role: key!(role).unwrap_or_default(),
        via,
        exec,
        host,
        port: key!(port),
        user: key!(user),
        socket: place_socket(socket),
        sudo: key!(sudo).unwrap_or(false),
        master_socket: key!(master_socket).map(place_socket),
        pin_maps: key!(pin_maps).unwrap_or(false),
        state_file: key!(state_file).map(|path| place(path.trim().into())),
        ephemeral: false,
        pod: None,
        name,
    })
}

fn beside(file: &Path, path: impl AsRef<Path>) -> PathBuf {
    let joined = file.parent().unwrap_or(file).join(path);
    std::path::absolute(&joined).unwrap_or(joined)
}

/// serde lists the expected keys in backticks after the unknown one.
pub fn with_hint(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next().filter(|_| message.starts_with("unknown field")) {
        Some(typed) => message.replacen("field", "key", 1) + &text::did_you_mean(typed, quoted),
        None => message.replacen("missing field", "missing key", 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: &str = "name = \"t\"\n[[nodes]]\nname = \"lb-[1-2]\"\nzone = \"z-b\"\n";

    fn parse(text: &str) -> Result<Inventory, String> {
        Inventory::parse(Path::new("/etc/t.toml"), text).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_as_people_save_it_equals_a_clean_one() {
        let clean = parse(SMALL).unwrap().nodes;
        let windows = format!("\u{feff}# ours\n\n{SMALL}via = \"SSH\"").replace('\n', " \r\n");
        assert_eq!(parse(&windows).unwrap().nodes, clean);
        assert_eq!(
            parse(&SMALL.replace("\"z-b\"", "\" z-b \"").replace("2]\"", "2] \"")).unwrap().nodes,
            clean
        );
    }

    #[test]
    fn errors_give_file_line_cause_and_a_suggestion() {
        for (extra, expected) in [
            ("sokcet = \"/s\"", &["/etc/t.toml:5:", "unknown key `sokcet`", "did you mean `socket`?"][..]),
            ("Role = \"a\"", &[":5:", "did you mean `role`?"]),
            ("via = \"diretc\"", &[":5:", "did you mean `direct`?"]),
            ("[[nodes]]\nname = \"lb-2\"\nzone = \"z\"", &[":6:", "lb-2 is listed twice"]),
            ("[[nodes]]\nname = \"x\"", &[":6:", "x has no `zone`"]),
            ("[[nodes]]\nname = \"x[1-200000]\"\nzone = \"z\"", &[":6:", "limit of 100000"]),
            ("[[nodes]]\nname = \"x;y\"", &[":6:", "not a valid node name"]),
            ("host = \"h[1-3]\"", &[":5:", "3 hosts for 2 names"]),
            ("socket = \"Master\"", &[":3:", "no `master_socket`"]),
            ("via = \"exec\"", &[":3:", "no `exec`"]),
            ("exec = [\"into\"]", &[":3:", "needs via = \"exec\""]),
            ("exec = \"kubectl exec -i\"", &[":5:", "a shell line, expected a list of words"]),
            ("exec = []", &[":5:", "names no program"]),
            ("via = \"exec\"\nexec = [\"into\", \"{Host}\"]", &["did you mean `{host}`?"]),
            ("[hooks]\npause_config = \"true\"", &["needs `resume_config`"]),
            ("[guards]\nmax_share_growth = nan", &[":6:", "1 or more"]),
        ] {
            let error = parse(&format!("{SMALL}{extra}\n")).unwrap_err();
            assert!(expected.iter().all(|part| error.contains(part)), "{extra}: {error}");
        }
    }

    #[test]
    fn one_haproxy_needs_no_name_zone_or_role() {
        let summary = |text: &str| {
            let Inventory { name, nodes, .. } = parse(text)?;
            let nodes = nodes.values().map(|it| format!("{} {} {} {}", it.name, it.via, it.zone, it.role));
            Ok::<_, String>(format!("{name}: {}", text::join(nodes, ", ")))
        };
        assert_eq!(summary("[[nodes]]\nsocket = 'a.sock'").unwrap(), "t: local direct default default");
        assert_eq!(summary("[[nodes]]\nhost = 'lb'").unwrap(), "t: lb ssh default default");
        for ambiguous in ["[[nodes]]\nvia = 'ssh'", "[[nodes]]\n[[nodes]]\nname = 'lb'"] {
            assert!(summary(ambiguous).unwrap_err().contains(":1: this node has no `name`"));
        }
        let error = Inventory::parse("my fleet.toml".as_ref(), "[[nodes]]").unwrap_err();
        assert!(error.to_string().contains("the inventory has no `name`"));
    }

    #[test]
    fn hosts_pair_with_names_and_local_paths_are_relative_to_the_file() {
        let nodes =
            parse(&format!("{SMALL}host = \"h[8-9]\"\nvia = \"direct\"\nsocket = \"a.sock\"")).unwrap().nodes;
        let second = nodes.values().nth(1).unwrap();
        assert_eq!((second.host.as_ref(), second.socket.to_string().as_str()), ("h9", "/etc/a.sock"));
    }
}
