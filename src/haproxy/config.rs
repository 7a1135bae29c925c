//! Reads the lines of haproxy.cfg that say what the runtime API does not.

use std::{collections::BTreeMap, path::Path, time::Duration};

use crate::model::{BackendConfig, Config, Loads, Period, ServerConfig};

#[derive(Clone, Copy)]
enum Section<'a> {
    Defaults(Option<&'a str>),
    Backend(&'a str),
    Other,
}

/// No template has more slots than this.
const MOST_SLOTS: usize = 100_000;

/// `printed` is every file's lines in the order that HAProxy reads them, as `NodeCommand::ReadConfig` prints
/// them. `None` if a file could not be read, or there is none.
pub fn read(printed: &str) -> Option<Config> {
    let lines =
        Vec::from_iter(printed.lines().filter_map(|line| shlex::split(line.split('#').next()?.trim())));
    let (mut config, mut conditions, mut slots) = (Config::default(), 0_usize, 0);
    let (mut base, mut file) = (None, None);
    let (mut named_defaults, mut last_defaults) = (BTreeMap::new(), BackendConfig::default());
    let (mut section, mut proxy) = (Section::Other, BackendConfig::default());
    let lines = lines.iter().map(|line| Vec::from_iter(line.iter().map(String::as_str)));
    for words in lines.chain([vec!["global"]]) {
        let sure = |loads| if conditions == 0 { loads } else { Loads::Unknown };
        match words[..] {
            ["hafleet-unreadable"] => return None,
            ["hafleet-sum", ref sum @ ..] => {
                config.checksums.extend(sum.first().and_then(|it| it.parse::<u32>().ok()))
            }
            // Not every `date` has nanoseconds.
            ["hafleet-written", seconds, ref rest @ ..] => {
                let nanos = rest.first().and_then(|it| it.parse().ok()).filter(|it| *it < 1_000_000_000);
                config.written = config.written.max(Duration::new(seconds.parse().ok()?, nanos.unwrap_or(0)))
            }
            [".if", ..] => conditions += 1,
            [".endif", ..] => conditions = conditions.saturating_sub(1),
            ["stats", "socket", address, ref options @ ..] => {
                config.sockets.push((address.into(), options.windows(2).any(|it| it == ["level", "admin"])))
            }
            ["zero-warning"] => config.zero_warning = true,
            ["grace", length] => config.grace = time(length).unwrap_or_default(),
            ["close-spread-time", "infinite"] => config.close_spread = Duration::MAX,
            ["close-spread-time", length] => config.close_spread = time(length).unwrap_or_default(),
            // Of these two, HAProxy takes the first.
            ["server-state-base", folder] => base = base.or(Some((folder, conditions > 0))),
            ["server-state-file", name] => file = file.or(Some((name, conditions > 0))),
            [
                keyword @ ("defaults" | "backend" | "listen" | "frontend" | "global" | "peers" | "ring"),
                ..,
            ] => {
                let ended = std::mem::take(&mut proxy);
                match section {
                    Section::Defaults(name) => {
                        named_defaults.extend(name.map(|name| (name, ended.clone())));
                        last_defaults = ended;
                    }
                    Section::Backend(name) => drop(config.backends.insert(name.into(), ended)),
                    Section::Other => {}
                }
                section = match (keyword, words.get(1)) {
                    ("defaults", name) => Section::Defaults(name.copied()),
                    ("backend" | "listen", Some(name)) => Section::Backend(name),
                    _ => Section::Other,
                };
                let unknown = BackendConfig { loads: Loads::Unknown, ..BackendConfig::default() };
                proxy = match (&words[..], section) {
                    ([.., "from", name], _) => named_defaults.get(name).cloned().unwrap_or(unknown),
                    (_, Section::Backend(_)) => last_defaults.clone(),
                    _ => BackendConfig::default(),
                };
                proxy.loads = if keyword == "defaults" { sure(proxy.loads) } else { proxy.loads };
            }
            ["load-server-state-from-file", "global"] if proxy.loads == Loads::Yes => {}
            ["load-server-state-from-file", "global"] => proxy.loads = sure(Loads::Yes),
            ["load-server-state-from-file", "none" | "local"] => proxy.loads = sure(Loads::No),
            ["load-server-state-from-file", ..] => proxy.loads = Loads::Unknown,
            ["option", "allbackups"] => proxy.all_backups = true,
            ["no", "option", "allbackups"] => proxy.all_backups = false,
            ["stick", "on" | "match", "dst" | "dst_port" | "be_id" | "be_name" | "int(1)"] => {
                proxy.all_stick = true
            }
            ["use_backend", name, ..] => config.routes.push(name.into()),
            ["use-server", name, ..] => proxy.named.push(name.into()),
            ["default-server", ref options @ ..] => {
                proxy.default_server = with(proxy.default_server, options)
            }
            ["server", name, address, ref options @ ..] => {
                proxy.is_conditional |= conditions > 0 || name.contains('$');
                let server = with(at(proxy.default_server, address, conditions), options);
                proxy.servers.insert(name.into(), server);
            }
            ["server-template", prefix, count, address, ref options @ ..] => {
                let (first, last) = count.split_once('-').unwrap_or(("1", count));
                let numbers =
                    first.parse::<usize>().ok().zip(last.parse().ok()).map(|(first, last)| first..last);
                slots += numbers.as_ref().map_or(0, |it| it.len().min(MOST_SLOTS));
                let numbers = numbers.filter(|_| slots < MOST_SLOTS).map(|it| it.start..=it.end);
                proxy.is_conditional |= conditions > 0 || prefix.contains('$') || numbers.is_none();
                let server = with(at(proxy.default_server, address, conditions), options);
                proxy.servers.extend(
                    numbers.into_iter().flatten().map(|number| (format!("{prefix}{number}"), server)),
                );
            }
            _ => {}
        }
    }
    let (base, is_base_in_doubt) = base.unwrap_or_default();
    config.state_file = file.map(|(name, _)| Path::new(base).join(name));
    config.is_state_file_conditional =
        file.is_some_and(|(name, is_in_doubt)| is_in_doubt || (is_base_in_doubt && !name.starts_with('/')));
    (!config.backends.is_empty()).then_some(config)
}

/// An address under an `.if` may not be the one that counts.
fn at(server: ServerConfig, address: &str, conditions: usize) -> ServerConfig {
    let address = address.rsplit('@').next().filter(|_| conditions == 0).unwrap_or_default();
    let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
    // With a sign, it is an offset from the client's port.
    let port = port.parse().ok().filter(|_| !port.starts_with('+'));
    ServerConfig { ip: host.trim_matches(['[', ']']).parse().ok(), port, ..server }
}

fn time(text: &str) -> Option<Duration> {
    text.parse().map(Duration::from_millis).or(text.parse().map(|it: Period| it.0)).ok()
}

fn with(mut server: ServerConfig, options: &[&str]) -> ServerConfig {
    for pair in options.windows(2) {
        match *pair {
            ["init-state", state] => server.starts_down = state.ends_with("down"),
            ["inter", length] => server.inter = time(length),
            ["downinter", length] => server.down_inter = time(length),
            _ => {}
        }
    }
    server
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_haproxy_can_work_out_is_unknown() {
        let config = read(
            "server-state-file 'a b' # c\nserver-state-base /run\nserver-state-file d\ndefaults\n.if defined(X)\n\
             load-server-state-from-file global\n.endif\nbackend a\nbackend b\nload-server-state-from-file global\n\
             backend c\nload-server-state-from-file \"$HOW\"\nserver \"$NAME\" 10.0.0.1:80",
        )
        .unwrap();
        assert_eq!(config.state_file, Some("/run/a b".into()));
        let backends =
            ["a", "b", "c"].map(|name| (config.backends[name].loads, config.backends[name].is_conditional));
        assert_eq!(backends, [(Loads::Unknown, false), (Loads::Yes, false), (Loads::Unknown, true)]);
    }

    #[test]
    fn a_state_file_under_a_condition_is_in_doubt() {
        for (lines, expected) in [
            (".if defined(X)\nserver-state-file /a\n.else\nserver-state-file /b\n.endif", true),
            (".if defined(X)\nserver-state-base /a\n.endif\nserver-state-file b", true),
            (
                "server-state-file /a\n.if defined(X)\nserver-state-file /b\nserver-state-base /c\n.endif",
                false,
            ),
        ] {
            assert_eq!(
                read(&format!("{lines}\nbackend a")).unwrap().is_state_file_conditional,
                expected,
                "{lines}"
            );
        }
    }

    #[test]
    fn a_server_has_its_defaults_under_its_own_options() {
        let config = read(
            "defaults d\noption allbackups\ndefault-server inter 12s init-state down\ndefaults\nlisten w from d\n\
             server a ipv6@[::1]:81 inter 500\nserver-template s 2-3 \"w.test:$PORT\" init-state up\npeers p\nserver b 10.0.0.1:1\n\
             backend x\nserver c 10.0.0.2:+1",
        )
        .unwrap();
        let server = |row: &str| {
            config.server(&row.parse().unwrap()).map(|it| (it.ip, it.port, it.starts_down, it.inter))
        };
        assert_eq!(
            server("w/a"),
            Some(("::1".parse().ok(), Some(81), true, Some(Duration::from_millis(500))))
        );
        assert_eq!(server("w/s3"), Some((None, None, false, Some(Duration::from_secs(12)))));
        assert_eq!(server("x/c"), Some(("10.0.0.2".parse().ok(), None, false, None)));
        assert_eq!((server("w/s1"), server("w/b")), (None, None));
        assert!(config.backends["w"].all_backups && !config.backends["x"].all_backups);
    }
}
