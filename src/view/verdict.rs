//! The answer of `verify`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    change::{Change, Phase},
    decide::verdict::{Problem, Verdict},
    model::{
        FleetName, NodeName, Outcome, RowId, range,
        text::{self, count},
    },
};

pub struct Answer<'a> {
    pub fleet: &'a FleetName,
    pub change: Option<&'a Change>,
    pub no_traffic: Vec<&'a str>,
    pub verdict: &'a Verdict,
    pub standing_by: &'a BTreeMap<NodeName, Vec<RowId>>,
    pub elsewhere: Option<String>,
}

impl Answer<'_> {
    pub fn json(&self) -> Value {
        let in_full = |(node, problem): (_, &Problem)| json!({"node": node, "rows": problem.rows(), "problem": problem.to_string()});
        let findings = self
            .verdict
            .0
            .iter()
            .flat_map(|(node, problems)| problems.iter().map(move |problem| (node, problem)));
        json!({
            "event": "verdict", "fleet": self.fleet, "change": self.change.map(|it| &it.id), "phase": self.change.map(Change::phase),
            "ok": self.verdict.outcome() == Outcome::Done, "nodes": self.verdict.0.len(), "problems": self.verdict.summary(),
            "findings": Vec::from_iter(findings.map(in_full)), "standing_by": self.standing_by, "elsewhere": self.elsewhere,
        })
    }

    fn headlines(&self, wrong: usize) -> Vec<String> {
        let (fleet, all, servers) =
            (self.fleet, count(self.verdict.0.len(), "node"), self.no_traffic.join(" "));
        if wrong > 0 {
            let asked = self.change.map(|change| format!("{} ({})", change.id, change.phase()));
            let asked =
                asked.into_iter().chain((!servers.is_empty()).then(|| format!("no traffic to {servers}")));
            return vec![format!(
                "NOT VERIFIED: {wrong} of {all} of {fleet} differ from {}",
                text::join(asked, " with ")
            )];
        }
        let of_change = self.change.map(|change| {
            match (&change.id, change.phase(), count(change.members.len(), "node")) {
                (id, Phase::Holding, nodes) => {
                    format!("verified: every hold of {id} is in place on {nodes} of {fleet}")
                }
                (id, phase, nodes) => {
                    format!("verified: {id} is {phase} and HOLDS NOTHING; {nodes} of {fleet} as it left them")
                }
            }
        });
        of_change
            .into_iter()
            .chain(
                (!servers.is_empty())
                    .then(|| format!("verified: no traffic to {servers} on {all} of {fleet}")),
            )
            .collect()
    }

    pub fn render(&self) -> String {
        let problems = self.verdict.summary();
        let mut lines = self.headlines(problems.len());
        lines.extend(range::by_text(&problems).into_iter().map(|(nodes, why)| format!("  {nodes}: {why}")));
        let mut notes = Vec::new();
        for change in self.change.iter() {
            notes.extend(change.undone().map(|(node, step)| (node, Problem::Undone(step).to_string())));
            let paused = change
                .members
                .iter()
                .filter(|(node, member)| member.config_paused.is_some() && !problems.contains_key(*node));
            notes.extend(paused.map(|(node, _)| (node, "the change has paused config management".into())));
        }
        let servers: std::collections::BTreeSet<_> =
            self.standing_by.values().flatten().map(|row| &row.server).collect();
        let unheld = format!("not held, but idle as a backup or down: {}", text::some_of(servers, 3));
        notes.extend(self.standing_by.keys().map(|node| (node, unheld.clone())));
        lines.extend(
            range::by_text(notes).into_iter().map(|(nodes, note)| format!("note: {note} on {nodes}")),
        );
        lines.extend(
            self.change
                .and_then(Change::runbook)
                .map(|it| format!("note: its runbook is NOT OVER, but at {it}")),
        );
        lines.extend(self.elsewhere.iter().map(|found| format!("warning: {found}")));
        lines.iter().map(|line| text::clean(line) + "\n").collect()
    }
}
