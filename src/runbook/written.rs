//! Reads a runbook's file, and says where and why it is wrong.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::params::{self, Assignment, Params};
use crate::{
    inventory::{LoadError, with_hint},
    model::{Invalid, Period, Runbook, Title, text},
};

pub const LARGEST_RUNBOOK: u64 = 1 << 20;
const MOST_STEPS: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "hafleet runbook")]
pub struct File {
    /// A name for plans and reports.
    name: Title,
    /// The names of its parameters. Each needs a `--set NAME=VALUE`.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    params: Vec<Spanned<String>>,
    /// One step. It has exactly one of `do`, `run`, `confirm` and `wait`.
    #[schemars(with = "Vec<StepKeys>", length(min = 1, max = MOST_STEPS))]
    steps: Vec<Spanned<StepKeys>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StepKeys {
    /// A name that no other step has.
    #[schemars(with = "Title")]
    name: Spanned<Title>,
    /// The words of a hafleet command, without the change's id.
    #[schemars(with = "Option<String>")]
    r#do: Option<Spanned<String>>,
    /// A command for sh, which runs in the runbook's folder.
    #[schemars(with = "Option<String>")]
    run: Option<Spanned<String>>,
    /// How long a `run` may take.
    #[schemars(with = "Option<Period>")]
    timeout: Option<Spanned<Period>>,
    /// A question for the operator.
    #[schemars(with = "Option<String>")]
    confirm: Option<Spanned<String>>,
    /// A time to wait, such as `10m`.
    #[schemars(with = "Option<String>")]
    wait: Option<Spanned<String>>,
}

/// A runbook with its values filled in. What the words of a `do` mean is for the command line to say.
#[derive(Debug, PartialEq)]
pub struct Written {
    pub name: Title,
    pub params: BTreeMap<String, String>,
    pub steps: Vec<WrittenStep>,
}

#[derive(Debug, PartialEq)]
pub struct WrittenStep {
    pub name: Title,
    pub what: What,
    /// Where that stands in the text.
    pub at: usize,
    pub warning: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum What {
    Do(Vec<String>),
    Run(String, Option<Period>),
    Confirm(String),
    Wait(Period),
}

type Fault = (Range<usize>, String);

/// A runbook's text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.into(), text: text::without_bom(text).replace("\r\n", "\n") }
    }

    /// An error about the line in which the byte `at` stands.
    pub fn fault(&self, at: usize, cause: String) -> LoadError {
        let line = self.text.bytes().take(at).filter(|byte| *byte == b'\n').count();
        let excerpt = self.text.lines().nth(line).unwrap_or_default().chars().take(120).collect();
        LoadError::Invalid { path: self.path.clone(), line: line + 1, excerpt, cause }
    }

    pub fn read(&self, given: &[Assignment]) -> Result<Written, LoadError> {
        read(&self.text, given).map_err(|(span, cause)| self.fault(span.start, cause))
    }
}

fn read(text: &str, given: &[Assignment]) -> Result<Written, Fault> {
    if text.len() as u64 > LARGEST_RUNBOOK {
        return Err((0..0, "a runbook is at most 1 MiB".into()));
    }
    let file: File = toml::from_str(text).map_err(|e| (e.span().unwrap_or(0..0), with_hint(e.message())))?;
    if file.steps.is_empty() {
        return Err((0..0, "the runbook has no [[steps]]".into()));
    }
    if let Some(step) = file.steps.get(MOST_STEPS) {
        return Err((step.span(), "a runbook has at most 1,000 steps".into()));
    }
    let (params, mut names) = (values(&file.params, given)?, BTreeSet::new());
    let step = |keys: &Spanned<StepKeys>| {
        let name = &keys.get_ref().name;
        if !names.insert(name.get_ref().clone()) {
            return Err((name.span(), format!("the name `{}` is repeated", name.get_ref())));
        }
        step(keys, &Params(&params))
    };
    let steps = file.steps.iter().map(step).collect::<Result<_, _>>()?;
    Ok(Written { name: file.name, params, steps })
}

fn values(declared: &[Spanned<String>], given: &[Assignment]) -> Result<BTreeMap<String, String>, Fault> {
    let names = Vec::from_iter(declared.iter().map(|it| it.get_ref().trim()));
    if let Some(Assignment { name, .. }) = given.iter().find(|it| !names.contains(&&it.name[..])) {
        let cause =
            format!("--set {name}: the runbook has no such parameter{}", text::did_you_mean(name, &names));
        return Err((declared.first().map_or(0..0, Spanned::span), cause));
    }
    let mut variables = BTreeSet::new();
    let mut value = |name: &str| {
        params::check_name(name)?;
        if !variables.insert(Runbook::variable(name)) {
            return Err(format!("the parameter {name} is repeated"));
        }
        match Vec::from_iter(given.iter().filter(|it| it.name == name).map(|it| &it.value))[..] {
            [] => Err(format!("the parameter {name} has no value: give --set {name}=VALUE")),
            // An unset variable in a pipeline gives an empty one, and `*-{zone}*` would then be every zone.
            [value] if value.trim().is_empty() => Err(format!("the value of {name} is empty")),
            [value] => Ok((name.to_owned(), value.clone())),
            _ => Err(format!("--set {name} is given twice")),
        }
    };
    names
        .iter()
        .zip(declared)
        .map(|(name, place)| value(name).map_err(|cause| (place.span(), cause)))
        .collect()
}

fn step(keys: &Spanned<StepKeys>, params: &Params) -> Result<WrittenStep, Fault> {
    let StepKeys { name, r#do, run, timeout, confirm, wait } = keys.get_ref();
    let [given] = Vec::from_iter([r#do, run, confirm, wait].into_iter().flatten())[..] else {
        return Err((name.span(), "a step has exactly one of `do`, `run`, `confirm` and `wait`".into()));
    };
    if let Some(timeout) = timeout.as_ref().filter(|_| run.is_none()) {
        return Err((timeout.span(), "only a `run` has a `timeout`".into()));
    }
    let text = given.get_ref().trim();
    let what = match (r#do, run, confirm) {
        _ if text.is_empty() => Err("it is empty".into()),
        _ if text.contains('\0') => Err("it has a NUL, which no command can be given".into()),
        (Some(_), ..) => words(text).and_then(|words| params.in_words(&words)).map(What::Do),
        (_, Some(_), _) => params
            .check_variables(text)
            .map(|()| What::Run(text.into(), timeout.as_ref().map(|it| *it.get_ref()))),
        (.., Some(_)) => params.in_text(text).map(What::Confirm),
        _ => params.in_text(text).and_then(|it| it.parse().map_err(|Invalid(cause)| cause)).map(What::Wait),
    };
    Ok(WrittenStep {
        name: name.get_ref().clone(),
        what: what.map_err(|cause| (given.span(), cause))?,
        at: given.span().start,
        warning: run.as_ref().and_then(|_| params.warning_for(text)),
    })
}

/// A line that is pasted from a ticket may begin with the program's name.
fn words(line: &str) -> Result<Vec<String>, String> {
    let words = shlex::split(line).ok_or("a quote is not closed")?;
    let words = words.strip_prefix(&["hafleet".to_owned()]).unwrap_or(&words);
    if words.is_empty() { Err("it names no command".into()) } else { Ok(words.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: &str =
        "name = \"r\"\nparams = [\"zone\"]\n[[steps]]\nname = \"out\"\ndo = \"maint a -z {zone}\"\n";

    fn read(text: &str, set: &str) -> Result<Written, String> {
        let given = Vec::from_iter(set.split_terminator(',').map(|it| it.parse().unwrap()));
        Source::new(Path::new("r.toml"), text).read(&given).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_as_people_save_it_equals_a_clean_one() {
        let clean = format!("{SMALL}[[steps]]\nname = \"b\"\nrun = '''\nset -e\n./b\n'''\n");
        let what = |text: &str| {
            Vec::from_iter(read(text, "zone=b").unwrap().steps.into_iter().map(|it| (it.name, it.what)))
        };
        let pasted = clean.replace("\"maint", "\" hafleet  maint").replace("\"out\"", "\" out \"");
        assert_eq!(
            what(&format!("\u{feff}# ours\n{}", pasted.trim_end()).replace('\n', "\r\n")),
            what(&clean)
        );
    }

    #[test]
    fn errors_give_the_line_and_the_cause() {
        let many =
            String::from_iter((0..1000).map(|at| format!("[[steps]]\nname = \"{at}\"\nwait = \"1s\"\n")));
        for (extra, set, expected) in [
            ("timeuot = \"1s\"", "zone=b", "r.toml:6: unknown key `timeuot`"),
            ("timeout = \"1s\"", "zone=b", ":6: only a `run`"),
            ("wait = \"1s\"", "zone=b", ":4: a step has exactly one"),
            ("", "", ":2: the parameter zone has no value"),
            ("", "zone= ", ":2: the value of zone is empty"),
            ("", "zone=b,zone=c", "given twice"),
            ("", "zone=b,zoen=c", "did you mean `zone`?"),
            ("[[steps]]\nname = \"out\"\nwait = \"1s\"", "zone=b", ":7: the name `out` is repeated"),
            ("[[steps]]\nname = \"b\"", "zone=b", ":7: a step has exactly one"),
            ("[[steps]]\nwait = \"1s\"", "zone=b", ":6: missing key `name`"),
            ("[[steps]]\nname = \"b\"\nwait = \"soon\"", "zone=b", ":8: \"soon\" is not a duration"),
            ("[[steps]]\nname = \"b\"\ndo = \"maint 'a\"", "zone=b", ":8: a quote is not closed"),
            ("[[steps]]\nname = \"b\"\nconfirm = \"{zoen}?\"", "zone=b", ":8: {zoen} is not among"),
            (
                "[[steps]]\nname = \"b\"\nrun = \"x $HAFLEET_PARAM_zone\"",
                "zone=b",
                "did you mean `HAFLEET_PARAM_ZONE`?",
            ),
            (&many, "zone=b", ":3003: a runbook has at most 1,000 steps"),
            (&"#".repeat(1 << 20), "zone=b", "at most 1 MiB"),
        ] {
            let error = read(&format!("{SMALL}{extra}\n"), set).unwrap_err();
            assert!(error.contains(expected), "{expected}: {error}");
        }
    }
}
