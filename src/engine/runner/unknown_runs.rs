//! Commands that an earlier run of a roll or a runbook began, and whose end it never saw.

use std::time::Duration;

use crate::{
    change::{Change, Run},
    engine::{Context, Refusal},
    model::{Event, NodeName, RunEnd, RunMark, Target, keyword},
    program::Program,
};

const PS_LIMIT: Duration = Duration::from_secs(10);

keyword!(
/// The operator's word on such a command.
UnknownRun { Again = "again", Done = "done" }
);

#[derive(Default)]
pub struct UnknownRuns {
    rebooted: Vec<Target>,
    /// No machine returns while these run: they are over, or on nodes, where that is waited for.
    harmless: Vec<Target>,
    /// These were started on another operator's machine, or may have scheduled a reboot that is still to come.
    out_of_sight: Vec<Target>,
}

impl UnknownRuns {
    /// Refuses while one can be seen running on this machine.
    pub async fn of(cx: &Context, change: &Change) -> Result<Self, Refusal> {
        let (mut all, mut running) = (Self::default(), Vec::new());
        for Run { target, boot, mark, .. } in change.unknown_runs() {
            let list = match (target, mark.as_ref().filter(|mark| mark.host == cx.host)) {
                (Target::Node { node }, _) if has_rebooted(cx, change, node, boot.as_ref()).await => {
                    &mut all.rebooted
                }
                (Target::Node { .. }, _) if boot.is_some() => &mut all.out_of_sight,
                (Target::Node { .. }, _) => &mut all.harmless,
                (_, Some(mark)) => match is_running(cx, mark).await {
                    Some(true) => &mut running,
                    Some(false) => &mut all.harmless,
                    None => &mut all.out_of_sight,
                },
                (_, None) => &mut all.out_of_sight,
            };
            list.push(target.clone());
        }
        if running.is_empty() { Ok(all) } else { Err(Refusal::StillRunning(running)) }
    }

    /// Those that the operator has to be asked about. To give the roll up, it is enough that none is running.
    pub fn to_ask_about(&self, gives_up: bool) -> Vec<&Target> {
        self.out_of_sight.iter().chain(self.harmless.iter().filter(|_| !gives_up)).collect()
    }

    /// Has `program` record what is known by now, and the operator's `word` on the rest.
    pub fn settle(self, word: Option<UnknownRun>, program: &mut Program) {
        let ended = |target, end, output: &str| Event::RunEnded { target, end, output: output.into() };
        let by_word = |target| {
            Some(match word? {
                UnknownRun::Done => ended(target, RunEnd::Succeeded, "by the operator's word"),
                UnknownRun::Again => {
                    ended(target, RunEnd::Failed, "by the operator's word, it has to run again")
                }
            })
        };
        let rebooted =
            self.rebooted.into_iter().map(|target| ended(target, RunEnd::Succeeded, "it has rebooted"));
        program.opening.splice(
            ..0,
            rebooted.chain(self.harmless.into_iter().chain(self.out_of_sight).filter_map(by_word)),
        );
    }
}

async fn has_rebooted(cx: &Context, change: &Change, node: &NodeName, before: Option<&String>) -> bool {
    let Some((member, before)) = change.members.get(node).zip(before) else { return false };
    cx.fleet.remote(&member.node).boot_id().await.is_ok_and(|now| now != *before)
}

/// `None` if the processes cannot be listed.
async fn is_running(cx: &Context, mark: &RunMark) -> Option<bool> {
    // The word goes through the environment, or the search would find itself.
    let search =
        r#"all=$(ps -A -ww -o args=) || exit 2; case $all in *"$HAFLEET_WORD"*) exit 0; esac; exit 1"#;
    let output =
        cx.fleet.network.run_here(search, &[("HAFLEET_WORD", mark.word.clone())], PS_LIMIT).await.ok()?;
    output.status().filter(|status| *status <= 1).map(|status| status == 0)
}
