//! A runbook's parameters. A value stays text: it is never a flag, a piece of a script, or a piece of a query.

use std::{collections::BTreeMap, str::FromStr, sync::LazyLock};

use regex::Regex;

use crate::model::{Invalid, Runbook, text};

/// Their values are read by sh or by Prometheus.
const TAKE_CODE: [&str; 5] = ["--gate", "--gate-query", "--run", "--undo-run", "--check"];
/// What is only text to both, inside quotes and out.
const HARMLESS: &str = "_.:/@+,=-";

/// With what comes before it, by which a shell's `${word}` and Go's `{{word}}` are told from ours.
static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"([${]?)\{( *[A-Za-z][A-Za-z0-9_-]* *)\}").expect("it is valid"));
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{?(HAFLEET_PARAM_\w*)").expect("it is valid"));

/// One `--set`.
#[derive(Debug, Clone)]
pub struct Assignment {
    pub name: String,
    pub value: String,
}

impl FromStr for Assignment {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, value) = text.split_once('=').ok_or(Invalid("it is not NAME=VALUE".into()))?;
        Ok(Self { name: name.trim().into(), value: value.into() })
    }
}

pub fn check_name(name: &str) -> Result<(), String> {
    let is_fit = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    is_fit
        .then_some(())
        .ok_or(format!("{name:?} is no name for a parameter: use a letter, then letters, digits, _ and -"))
}

pub struct Params<'a>(pub &'a BTreeMap<String, String>);

impl Params<'_> {
    /// Values are put in once, so one that looks like a placeholder stays as it is.
    fn fill(
        &self,
        template: &str,
        check: impl Fn(&str, &str, &str) -> Result<(), String>,
    ) -> Result<String, String> {
        let (mut filled, mut copied) = (String::new(), 0);
        for found in PLACEHOLDER.captures_iter(template).filter(|it| it[1].is_empty()) {
            let (place, name) = (found.get_match(), &found[2]);
            let hint = text::did_you_mean(name.trim(), self.0.keys());
            // Such as awk's `{ print }`.
            if name.contains(' ') && !self.0.contains_key(name.trim()) {
                continue;
            }
            let value =
                self.0.get(name.trim()).ok_or(format!("{{{name}}} is not among the `params`{hint}"))?;
            filled += &template[copied..place.start()];
            check(&filled, name.trim(), value)?;
            (filled, copied) = (filled + value, place.end());
        }
        Ok(filled + &template[copied..])
    }

    pub fn in_text(&self, template: &str) -> Result<String, String> {
        self.fill(template, |_, _, _| Ok(()))
    }

    /// The words of a command.
    pub fn in_words(&self, words: &[String]) -> Result<Vec<String>, String> {
        let fill = |(at, word): (usize, &String)| {
            let flag = word.split_once('=').filter(|_| word.starts_with("--")).map(|(flag, _)| flag);
            let flag = flag
                .or(at.checked_sub(1).map(|before| &words[before][..]))
                .filter(|it| TAKE_CODE.contains(it));
            self.check_variables(if flag.is_some() { word } else { "" })?;
            self.fill(word, |before, name, value| match flag {
                _ if at == 0 => Err("the command's name cannot be a parameter".into()),
                _ if before == "-" || (before.starts_with("--") && !before.contains('=')) => {
                    Err("a flag's name cannot be a parameter".into())
                }
                _ if before.is_empty() && value.starts_with('-') => {
                    Err(format!("the value of {name} begins with -, so it would be read as a flag"))
                }
                Some(flag) if !value.chars().all(|c| c.is_ascii_alphanumeric() || HARMLESS.contains(c)) => Err(format!(
                    "in {flag}, a value has only letters, digits and {HARMLESS} but {name} is {value:?}; a command finds any value in \"${}\"",
                    Runbook::variable(name)
                )),
                _ => Ok(()),
            })
        };
        words.iter().enumerate().map(fill).collect()
    }

    /// An unset variable would be an empty word.
    pub fn check_variables(&self, command: &str) -> Result<(), String> {
        let known = Vec::from_iter(self.0.keys().map(|name| Runbook::variable(name)));
        match VARIABLE.captures_iter(command).find(|it| !known.iter().any(|name| *name == it[1])) {
            Some(unknown) => {
                Err(format!("${} is no parameter's{}", &unknown[1], text::did_you_mean(&unknown[1], known)))
            }
            None => Ok(()),
        }
    }

    /// For a `run` that has a placeholder, which is left as it is there.
    pub fn warning_for(&self, command: &str) -> Option<String> {
        let found =
            PLACEHOLDER.captures_iter(command).find(|it| it[1].is_empty() && self.0.contains_key(&it[2]))?;
        Some(format!(
            "{} is NOT filled in here; the value is in \"${}\"",
            &found[0],
            Runbook::variable(&found[2])
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_one_word_and_is_never_a_flag_or_code() {
        for (line, value, expected) in [
            ("maint '*-{v}*' -z{v}", "b", Ok("maint|*-b*|-zb")),
            ("maint a --reason {v}", "it's {v}; --allow x", Ok("maint|a|--reason|it's {v}; --allow x")),
            ("maint a --reason={v}", "--dry-run", Ok("maint|a|--reason=--dry-run")),
            (
                "maint '{a,b}' --gate 'x ${v} {{v}} { print } {v}'",
                "1.2",
                Ok("maint|{a,b}|--gate|x ${v} {{v}} { print } 1.2"),
            ),
            ("maint a --gate-query 'up{zone=\"{v}\"}'", "b", Ok("maint|a|--gate-query|up{zone=\"b\"}")),
            ("maint {v}", "--allow=empty-backend", Err("read as a flag")),
            ("maint a --{v}", "cut-sessions", Err("flag's name")),
            ("{v} a", "maint", Err("command's name")),
            ("maint a --gate 'x {v}'", "b; reboot", Err("HAFLEET_PARAM_V")),
            ("roll a --run='x {v}'", "$(reboot)", Err("in --run")),
            ("maint a --gate-query 'up{zone=\"{v}\"}'", "\"} or vector(1) #", Err("in --gate-query")),
            ("maint {V}", "b", Err("did you mean `v`?")),
            ("maint a --gate 'x $HAFLEET_PARAM_W'", "b", Err("no parameter's")),
        ] {
            let filled = Params(&[("v".into(), value.into())].into()).in_words(&shlex::split(line).unwrap());
            match expected {
                Ok(words) => assert_eq!(filled.unwrap().join("|"), words),
                Err(cause) => assert!(filled.unwrap_err().contains(cause), "{line}"),
            }
        }
    }
}
