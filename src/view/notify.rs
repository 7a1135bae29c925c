//! The few events that the people around a change hear of, as messages for a chat.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::event::{details, exposure};
use crate::model::{
    Cause, ChangeId, Closure, Event, FleetName, NodeName, Notice, Outcome, Part, StepState, Summary, keyword,
    range,
    text::{self, count},
};

const LONGEST_QUOTE: usize = 300;
const MOST_DETAILS: usize = 5;

keyword!(Happening {
    Start = "start",
    Finish = "finish",
    Halt = "halt",
    Repair = "repair",
    Restore = "restore",
    Release = "release",
});

#[derive(Debug, Clone, Default)]
struct Repairs {
    rows: usize,
    causes: BTreeSet<Cause>,
    longest_exposure_ms: u64,
}

/// The payload. Its keys are an interface, and none is one that Slack or Mattermost would obey.
#[derive(Debug, Clone, Serialize)]
pub struct Message {
    pub event: Happening,
    at: Timestamp,
    fleet: FleetName,
    change: ChangeId,
    operator: String,
    reason: String,
    nodes: BTreeSet<NodeName>,
    text: String,
    #[serde(skip)]
    repairs: Repairs,
}

impl Message {
    /// Takes in a later repair of the same change, so that a reload of the fleet is one message.
    pub fn absorb(&mut self, later: &Self) -> bool {
        let alike = [self.event, later.event] == [Happening::Repair; 2] && self.change == later.change;
        if alike {
            self.nodes.extend(later.nodes.iter().cloned());
            self.repairs.rows += later.repairs.rows;
            self.repairs.causes.extend(&later.repairs.causes);
            self.repairs.longest_exposure_ms =
                self.repairs.longest_exposure_ms.max(later.repairs.longest_exposure_ms);
        }
        alike
    }

    /// Words a repair's text, once nothing more is to be absorbed.
    pub fn worded(mut self) -> Self {
        if self.event == Happening::Repair {
            let Repairs { rows, causes, longest_exposure_ms } = &self.repairs;
            self.text += &format!(
                "repaired {} on {} after {}, exposure at most {}",
                count(*rows, "row"),
                quoted(&range::fold(&self.nodes)),
                text::join(causes, ", "),
                exposure(*longest_exposure_ms)
            );
        }
        self
    }
}

/// Somebody's text as a code span, in which neither Slack nor Mattermost formats, links or mentions.
/// Both read `<...>` even there, and an @ at the start of a word is parted from it for other readers.
fn quoted(words: &str) -> String {
    let (words, mut out) = (text::clean(words), String::from("`"));
    for c in words.trim().chars().take(LONGEST_QUOTE) {
        match c {
            '&' => out += "&amp;",
            '<' => out += "&lt;",
            '>' => out += "&gt;",
            '`' => out.push('\''),
            '@' if !out.ends_with(char::is_alphanumeric) => out += "@\u{200b}",
            c => out.push(c),
        }
    }
    out + if words.trim().chars().count() > LONGEST_QUOTE { "…`" } else { "`" }
}

/// How far a run has been told of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Run {
    Begun,
    /// Its batches are not told of.
    Rolling,
    Restored,
    PartRestored,
}

pub struct Teller {
    fleet: FleetName,
    operator: String,
    runs: BTreeMap<ChangeId, Run>,
}

impl Teller {
    pub fn new(fleet: FleetName, operator: String) -> Self {
        Self { fleet, operator, runs: BTreeMap::new() }
    }

    pub fn tell(&mut self, Notice { change, record }: &Notice) -> Option<Message> {
        let change = change.as_ref()?;
        let who = || quoted(&self.operator);
        let (mut nodes, mut reason, mut repairs) = (BTreeSet::new(), "", Repairs::default());
        let is_rolling = self.runs.get(change) == Some(&Run::Rolling);
        let (event, words) = match &record.event {
            Event::Roll { roll } => {
                reason = &roll.reason;
                let of = count(roll.batches.concat().len(), roll.kind.noun());
                (Happening::Start, format!("{} starts a roll of {of}", who()))
            }
            Event::Runbook { runbook, .. } => (
                Happening::Start,
                format!("{} applies the runbook {}", who(), quoted(&runbook.name.to_string())),
            ),
            Event::RunbookStep { state: StepState::Done, .. } => {
                self.runs.insert(change.clone(), Run::Begun);
                return None;
            }
            Event::Job { job } if job.undoes => (Happening::Restore, format!("{} undoes the roll", who())),
            Event::Step { .. } | Event::Restore { .. } | Event::Closed { how: Closure::Restored, .. }
                if is_rolling =>
            {
                return None;
            }
            Event::Step { step } if step.under_command => {
                (Happening::Start, format!("{} goes on with the roll", who()))
            }
            Event::Step { step } => {
                reason = &step.reason;
                nodes.extend(step.nodes.iter().map(|node| node.name.clone()));
                let on = count(nodes.len(), "node");
                (Happening::Start, format!("{} starts {} on {on}", who(), quoted(&step.to_string())))
            }
            Event::Restore { reason: given, part, .. } => {
                reason = given;
                let what = match part {
                    None => "a restore".into(),
                    Some(Part::Nodes(some)) => {
                        nodes.clone_from(some);
                        format!("a restore of {}", quoted(&range::fold(some)))
                    }
                    Some(Part::Steps(steps)) => format!("to undo step {}", text::join(steps, ", ")),
                };
                (Happening::Restore, format!("{} starts {what}", who()))
            }
            // A resumed run has no record of its own.
            Event::Wave { stage, .. } if !self.runs.contains_key(change) => {
                (Happening::Start, format!("{} goes on with {stage}", who()))
            }
            Event::Closed { how: Closure::Restored, .. } => {
                self.runs.insert(change.clone(), Run::Restored);
                return None;
            }
            Event::PartRestored { .. } => {
                self.runs.insert(change.clone(), Run::PartRestored);
                return None;
            }
            Event::Closed { how: Closure::Released, .. } => {
                (Happening::Release, format!("{} has released it; states stay as they are", who()))
            }
            Event::Ended(summary) => {
                nodes.extend(summary.problems.keys().cloned());
                ending(summary, self.runs.remove(change))
            }
            Event::Repaired { node, cause, rows, entries, exposure_ms } => {
                nodes.insert(node.clone());
                repairs = Repairs {
                    rows: rows.len() + entries.len(),
                    causes: [*cause].into(),
                    longest_exposure_ms: *exposure_ms,
                };
                (Happening::Repair, String::new())
            }
            _ => return None,
        };
        if matches!(event, Happening::Start | Happening::Restore) {
            let is_roll = match &record.event {
                Event::Step { step } => step.under_command,
                other => matches!(other, Event::Roll { .. } | Event::Job { .. }),
            };
            self.runs.insert(change.clone(), if is_roll { Run::Rolling } else { Run::Begun });
        }
        let because =
            if reason.trim().is_empty() { String::new() } else { format!(", for {}", quoted(reason)) };
        Some(Message {
            event,
            at: record.at,
            fleet: self.fleet.clone(),
            change: change.clone(),
            operator: self.operator.clone(),
            reason: reason.into(),
            nodes,
            text: format!("{} on {}: {words}{because}", quoted(change.as_ref()), quoted(self.fleet.as_ref())),
            repairs,
        })
    }
}

fn ending(summary: &Summary, run: Option<Run>) -> (Happening, String) {
    let (all, rows) = (count(summary.nodes, "node"), count(summary.rows_changed, "row"));
    let how = match summary.outcome {
        Outcome::Done => {
            let done = match run {
                Some(Run::Restored) => "restored",
                Some(Run::PartRestored) => "that part is restored and the rest is still open",
                Some(Run::Begun | Run::Rolling) | None => "done",
            };
            return (Happening::Finish, format!("{done}, {all} verified, {rows} changed"));
        }
        Outcome::Incomplete => "HALTED",
        Outcome::Interrupted => "INTERRUPTED",
    };
    let headline = match summary.problems.len() {
        0 => format!("{how}, {rows} changed"),
        wrong => format!("{how} with {wrong} of {all} not done, {rows} changed"),
    };
    let details = details(summary).into_iter().take(MOST_DETAILS).map(|line| quoted(&line));
    (Happening::Halt, text::join(std::iter::once(headline).chain(details), "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Record;

    #[test]
    fn a_persons_text_cannot_leave_its_code_span() {
        assert_eq!(
            quoted("` <!channel> @all *b* [x](http://y) & me@host\n# h"),
            "`' &lt;!channel&gt; @\u{200b}all *b* [x](http://y) &amp; me@host # h`"
        );
        assert_eq!(quoted(&"é".repeat(400)), format!("`{}…`", "é".repeat(300)));
    }

    #[test]
    fn repairs_of_one_change_become_one_message() {
        let mut teller = Teller::new("prod".parse().unwrap(), "me".into());
        let mut repair = |change: &str, node: &str, exposure_ms| {
            let (node, rows) = (node.parse().unwrap(), vec!["web/a".parse().unwrap()]);
            let event =
                Event::Repaired { entries: Vec::new(), node, cause: Cause::Reload, rows, exposure_ms };
            let record = Record { at: Timestamp::UNIX_EPOCH, event };
            teller.tell(&Notice { change: change.parse().ok(), record }).unwrap()
        };
        let mut first = repair("C", "lb-1", 9);
        assert!(first.absorb(&repair("C", "lb-2", 31)) && !first.absorb(&repair("D", "lb-3", 99)));
        assert_eq!(
            first.worded().text,
            "`C` on `prod`: repaired 2 rows on `lb-[1-2]` after reload, exposure at most 31ms"
        );
    }
}
