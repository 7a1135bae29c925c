//! Whether sh could start a command line, found out without running it.

use std::collections::{BTreeMap, BTreeSet};

use crate::transport::{Output, TransportError, quote};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lack {
    pub what: String,
    /// Otherwise the command may work all the same.
    pub is_certain: bool,
}

/// What is wrong with each of `commands` that has anything wrong. `run` runs a script where they would run.
pub async fn lacking(
    commands: BTreeSet<String>,
    run: impl AsyncFnOnce(String) -> Result<Output, TransportError>,
) -> BTreeMap<String, Lack> {
    let mut doubts = Vec::new();
    for command in &commands {
        let unreadable = Lack { what: "is not valid sh".into(), is_certain: true };
        doubts.push((command, format!("sh -n -c {} 2>/dev/null", quote(command)), unreadable));
        for (program, is_under_sudo) in first_programs(command) {
            let test = match program.contains('/') {
                true => format!("[ -f {0} ] && [ -x {0} ]", quote(&program)),
                false if is_under_sudo => {
                    format!("(PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin; command -v {})", quote(&program))
                }
                false => format!("command -v {}", quote(&program)),
            };
            // Root has a PATH of its own, and sees more.
            let lack =
                Lack { what: format!("needs `{program}`, which is no program"), is_certain: !is_under_sudo };
            doubts.push((command, test, lack));
        }
    }
    if doubts.is_empty() {
        return BTreeMap::new();
    }
    let lines = doubts
        .iter()
        .enumerate()
        .map(|(at, (_, test, _))| format!("{test} >/dev/null || echo lacks-{at}.\n"));
    match run(lines.collect()).await.and_then(Output::success) {
        Ok(printed) => {
            let found =
                doubts.into_iter().enumerate().filter(|(at, _)| printed.contains(&format!("lacks-{at}.")));
            found.rev().map(|(_, (command, _, lack))| (command.clone(), lack)).collect()
        }
        Err(error) => {
            let unknown = || Lack { what: format!("could not be looked for ({error})"), is_certain: false };
            commands.iter().map(|command| (command.clone(), unknown())).collect()
        }
    }
}

/// The programs of the line's first pipeline, each with whether sudo runs it. Later ones may be made or chosen by
/// what comes before them.
fn first_programs(line: &str) -> Vec<(String, bool)> {
    let mut found = Vec::new();
    for (text, is_piped) in simple_commands(line) {
        let words = shlex::split(text).unwrap_or_default();
        let is_sudo = |word: &String| ["sudo", "$HAFLEET_SUDO", "${HAFLEET_SUDO}"].contains(&word.as_str());
        let is_a_prefix = |word: &&String| {
            is_sudo(word)
                || ["!", "exec"].contains(&word.as_str())
                || (word.contains('=') && !word.starts_with("PATH="))
        };
        let is_plain = |c: char| c.is_alphanumeric() || "_-+./@: ".contains(c);
        match words.iter().find(|word| !is_a_prefix(word)) {
            None if words.is_empty() => continue,
            Some(word) if word == "set" => continue,
            Some(word)
                if word.chars().all(is_plain) && !word.starts_with('-') && !text.contains(['(', '`']) =>
            {
                found.push((word.clone(), words.iter().take_while(is_a_prefix).any(is_sudo)))
            }
            _ => break,
        }
        if !is_piped {
            break;
        }
    }
    found
}

/// The line cut at its operators. With each part, whether a pipe follows it.
fn simple_commands(line: &str) -> Vec<(&str, bool)> {
    let (mut parts, mut start, mut quote, mut is_escaped) = (Vec::new(), 0, None, false);
    for (at, c) in line.char_indices() {
        match (quote, c) {
            _ if std::mem::take(&mut is_escaped) => {}
            (None | Some('"'), '\\') => is_escaped = true,
            (None, '#') if line[start..at].trim().is_empty() => quote = Some('\n'),
            (None, '\'' | '"') => quote = Some(c),
            (Some(end), _) if end == c => quote = None,
            (None, ';' | '&' | '|' | '\n') => {
                parts.push((&line[start..at], c == '|' && !line[at + 1..].starts_with('|')));
                start = at + 1;
            }
            _ => {}
        }
    }
    parts.push((&line[start..], false));
    parts
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_programs_that_are_sure_to_be_needed_are_looked_for() {
        for (line, programs) in [
            ("./check 'a;b' | jq .ok", "./check jq"),
            ("# it's ours\nset -eu\nTF_LOG=1 terraform apply; later", "terraform"),
            ("! $HAFLEET_SUDO chef-client-is-enabled", "sudo:chef-client-is-enabled"),
            ("sudo -u app deploy", ""),
            ("make && ./built", "make"),
            ("test -x a || b", "test"),
            ("\"$TOOL\" run", ""),
            ("V=$(cat a b) run", ""),
            ("PATH=/opt/bin tool", ""),
            ("f() { a; }; f", ""),
            ("'./my script' 2>&1", "./my script"),
        ] {
            let found = super::first_programs(line).into_iter();
            let found = found.map(|(program, sudo)| if sudo { format!("sudo:{program}") } else { program });
            assert_eq!(Vec::from_iter(found).join(" "), programs, "{line}");
        }
    }
}
