//! Whether sh could start a command line, found out without running it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{Hook, Hooks, text},
    node::RemoteNode,
    transport::{NodeCommand, Output, TransportError, quote},
};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lack {
    pub what: String,
    /// Otherwise the command may work all the same.
    pub is_certain: bool,
}

pub async fn lacking_on(remote: &RemoteNode, commands: BTreeSet<String>) -> BTreeMap<String, Lack> {
    let run = async |script| remote.transport.run(&NodeCommand::Inspect(script), remote.timeout * 2).await;
    lacking(commands, remote.node.sudo, run).await
}

/// Those of the `wanted` hooks that could not start on the node.
pub async fn lacking_hooks(remote: &RemoteNode, hooks: &Hooks, wanted: &[Hook]) -> Vec<(Hook, Lack)> {
    let scripts = Vec::from_iter(wanted.iter().filter_map(|hook| Some((*hook, hooks.script(*hook)?))));
    let lacks = lacking_on(remote, scripts.iter().map(|(_, script)| String::from(*script)).collect()).await;
    scripts.into_iter().filter_map(|(hook, script)| Some((hook, lacks.get(script)?.clone()))).collect()
}

/// What is wrong with each of `commands` that has anything wrong. `run` runs a script where they would run, and
/// `has_sudo` says whether `$HAFLEET_SUDO` is set there.
pub async fn lacking(
    commands: BTreeSet<String>,
    has_sudo: bool,
    run: impl AsyncFnOnce(String) -> Result<Output, TransportError>,
) -> BTreeMap<String, Lack> {
    let mut doubts = Vec::new();
    for command in &commands {
        let unreadable = Lack { what: "is not valid sh".into(), is_certain: true };
        doubts.push((command, format!("sh -n -c {} 2>/dev/null", quote(command)), unreadable));
        let calls = first_calls(command, has_sudo);
        doubts.extend(calls.iter().flat_map(Call::tests).map(|(test, lack)| (command, test, lack)));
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

struct Call {
    program: String,
    /// `None` if the shell has a part in them.
    arguments: Option<Vec<String>>,
    is_under_sudo: bool,
    /// `||` follows it.
    may_fail: bool,
}

impl Call {
    /// Commands that succeed if the call can start, each with what its failure means. The first to fail counts.
    fn tests(&self) -> Vec<(String, Lack)> {
        let program = quote(&self.program);
        let lack = |what: String, is_certain: bool| Lack { what, is_certain: is_certain && !self.may_fail };
        let missing = |is_certain| lack(format!("needs `{}`, which is no program", self.program), is_certain);
        let is_there = match self.program.contains('/') {
            true => format!("[ -f {program} ] && [ -x {program} ]"),
            false if self.is_under_sudo => {
                format!("(PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin; command -v {program})")
            }
            false => format!("command -v {program}"),
        };
        if !self.is_under_sudo {
            return vec![(is_there, missing(true))];
        }
        // Root has a PATH of its own, and sees more. Only a sudo that lists its rules with no password can say.
        let mut tests = vec![
            ("command -v sudo".into(), lack("needs `sudo`, which is no program".into(), true)),
            (format!("! LC_ALL=C sudo -n -l {program} 2>&1 | grep -q 'command not found'"), missing(true)),
        ];
        tests.extend(self.arguments.as_ref().map(|arguments| {
            let words = text::join([&self.program].into_iter().chain(arguments).map(|it| quote(it)), " ");
            let refused = lack(format!("runs `{words}`, which sudo does not allow"), true);
            (format!("{{ ! sudo -n -l || sudo -n -l {words}; }} 2>&1"), refused)
        }));
        tests.push((format!("{{ sudo -n -l {program} || {is_there}; }} 2>&1"), missing(false)));
        tests
    }
}

/// The line's first pipeline. Later programs may be made or chosen by what comes before them.
fn first_calls(line: &str, has_sudo: bool) -> Vec<Call> {
    const IF_SUDO: [&str; 2] = ["$HAFLEET_SUDO", "${HAFLEET_SUDO}"];
    let mut found = Vec::new();
    for (text, then) in simple_commands(line) {
        let words = shlex::split(text).unwrap_or_default();
        let is_a_prefix = |word: &&String| {
            ["sudo", "!", "exec"].iter().chain(&IF_SUDO).any(|prefix| prefix == word)
                || (word.contains('=') && !word.starts_with("PATH="))
        };
        let (prefixes, call) = words.split_at(words.iter().take_while(is_a_prefix).count());
        let is_plain = |word: &String| word.chars().all(|c| c.is_alphanumeric() || "_-+./@:=, ".contains(c));
        match call {
            [] if words.is_empty() => continue,
            [word, ..] if word == "set" => continue,
            [program, arguments @ ..]
                if is_plain(program)
                    && !program.starts_with('-')
                    && !program.starts_with("PATH=")
                    && !text.contains(['(', '`']) =>
            {
                found.push(Call {
                    program: program.clone(),
                    arguments: arguments.iter().all(is_plain).then(|| arguments.to_vec()),
                    is_under_sudo: prefixes
                        .iter()
                        .any(|word| word == "sudo" || (has_sudo && IF_SUDO.contains(&word.as_str()))),
                    may_fail: then == Then::Or,
                })
            }
            _ => break,
        }
        if then != Then::Pipe {
            break;
        }
    }
    found
}

#[derive(PartialEq, Eq)]
enum Then {
    Pipe,
    Or,
    Other,
}

/// The line cut at its operators, with the one that follows each part.
fn simple_commands(line: &str) -> Vec<(&str, Then)> {
    let (mut parts, mut start, mut quote, mut is_escaped) = (Vec::new(), 0, None, false);
    for (at, c) in line.char_indices() {
        match (quote, c) {
            _ if std::mem::take(&mut is_escaped) => {}
            (None | Some('"'), '\\') => is_escaped = true,
            (None, '#') if line[start..at].trim().is_empty() => quote = Some('\n'),
            (None, '\'' | '"') => quote = Some(c),
            (Some(end), _) if end == c => quote = None,
            (None, '&') if line[..at].ends_with('>') => {}
            (None, ';' | '&' | '|' | '\n') => {
                let then = match c {
                    '|' if line[at + 1..].starts_with('|') => Then::Or,
                    '|' => Then::Pipe,
                    _ => Then::Other,
                };
                parts.push((&line[start..at], then));
                start = at + 1;
            }
            _ => {}
        }
    }
    parts.push((&line[start..], Then::Other));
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
            let found = super::first_calls(line, true).into_iter();
            let found =
                found.map(|it| if it.is_under_sudo { format!("sudo:{}", it.program) } else { it.program });
            assert_eq!(Vec::from_iter(found).join(" "), programs, "{line}");
        }
    }
}
