//! The little that is read from the ssh config's own text: what tells hosts apart, and what could
//! change ssh's answer. Whatever is unusual counts as "anything could".

use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

/// Its patterns, each with whether it is negated.
pub struct HostLine(Vec<(bool, WildMatch)>);

impl HostLine {
    pub fn matches(&self, name: &str) -> bool {
        let mut matching = self.0.iter().filter(|(_, pattern)| pattern.matches(name)).peekable();
        matching.peek().is_some() && matching.all(|(negated, _)| !negated)
    }
}

/// Each line's keyword in small letters, and the rest of it.
fn settings(config: &str) -> impl Iterator<Item = (String, &str)> {
    config.lines().map(str::trim).filter(|line| !line.starts_with('#')).map(|line| {
        let (keyword, rest) = line.split_once([' ', '\t', '=']).unwrap_or((line, ""));
        (keyword.trim_matches('"').to_lowercase(), rest.trim_start_matches([' ', '\t', '=']))
    })
}

/// `None` if anything else in the file could tell one host from another.
pub fn host_lines(config: &str) -> Option<Vec<HostLine>> {
    let is_usual = |c: char| c.is_ascii_alphanumeric() || " \t._-:*?!".contains(c);
    let pattern = |word: &str| (word.starts_with('!'), WildMatch::new(word.trim_start_matches('!')));
    let mut found = Vec::new();
    for (keyword, rest) in settings(config) {
        match &keyword[..] {
            "host" if rest.chars().all(is_usual) => {
                found.push(HostLine(rest.split_whitespace().map(pattern).collect()))
            }
            "host" | "match" | "canonicalizehostname" => return None,
            "include" if rest.contains('%') => return None,
            _ => {}
        }
    }
    Some(found)
}

/// The files and folders in which a new Include would show. `None` if the answer can change with no
/// file changing.
pub fn include_places(config: &str, home: &Path) -> Option<Vec<PathBuf>> {
    let mut places = Vec::new();
    for (keyword, rest) in settings(config) {
        match &keyword[..] {
            "match" if ["exec", "localnetwork"].iter().any(|word| rest.to_lowercase().contains(word)) => {
                return None;
            }
            "canonicalizehostname" => return None,
            "include" => {
                for word in shlex::split(rest)? {
                    let is_pattern = |text: &str| text.contains(['*', '?', '[']);
                    let place = match word.rsplit_once('/') {
                        _ if !is_pattern(&word) => &word,
                        Some((folder, _)) => folder,
                        None => "",
                    };
                    match place.strip_prefix("~/") {
                        _ if is_pattern(place) || place.contains(['%', '$']) => return None,
                        Some(in_home) => places.push(home.join(in_home)),
                        None if place.starts_with('~') => return None,
                        // A relative path is in one of these, by whose config has it.
                        None => {
                            places.extend([home.join(".ssh").join(place), Path::new("/etc/ssh").join(place)])
                        }
                    }
                }
            }
            _ => {}
        }
    }
    places.dedup();
    Some(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_include_is_watched_where_a_new_file_would_appear() {
        for (config, expected) in [
            ("Match final all\n# Include x", Some(&[][..])),
            ("Include /a/*.conf \"/b c\" ~/d/*", Some(&["/a", "/b c", "/h/d"])),
            ("include=conf.d/*", Some(&["/h/.ssh/conf.d", "/etc/ssh/conf.d"])),
            ("Include /a/*/config", None),
            ("Include /a/%h", None),
            ("Match host a EXEC on-vpn", None),
        ] {
            let expected = expected.map(|places| places.iter().map(PathBuf::from).collect());
            assert_eq!(include_places(config, Path::new("/h")), expected, "{config}");
        }
    }
}
