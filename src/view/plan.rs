//! The plan as the operator reads it before confirming.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    inventory::range::fold,
    model::{
        Options, Stage,
        text::{self, count},
    },
    plan::{Plan, StagePlan},
};

const MOST_LINES: usize = 60;

pub fn render(plan: &Plan) -> String {
    let mut out = vec![format!("Fleet {}, change {}", plan.fleet, plan.change)];
    let mut first_wave = 1;
    for stage in &plan.stages {
        out.extend(stage_lines(stage, first_wave));
        first_wave += stage.waves.len();
    }
    if plan.stages.is_empty() {
        out.push("No wave is left: any holds are checked, and put back if they have lapsed.".into());
    }
    let mut traffic = BTreeMap::<_, Vec<_>>::new();
    for shift in &plan.traffic {
        traffic.entry(&shift.nodes).or_default().push(format!(
            "{}: {} -> {}{}",
            shift.backend,
            shift.before,
            shift.after,
            if shift.uncertain { " *" } else { "" }
        ));
    }
    for (nodes, lines) in traffic {
        section(&mut out, &format!("Traffic on {}:", fold(nodes)), lines);
    }
    if plan.traffic.iter().any(|shift| shift.uncertain) {
        out.push("  * with `option allbackups`; without it the first backup takes all. The runtime API cannot tell which.".into());
    }
    section(&mut out, "Load on the nodes that stay:", plan.load.clone());
    let unreachable = crate::inventory::range::by_text(&plan.unreachable).into_iter();
    section(
        &mut out,
        "Counted as failed:",
        unreachable.map(|(nodes, why)| format!("{nodes}: {why}")).collect(),
    );
    section(&mut out, "Warnings:", plan.warnings.clone());
    section(
        &mut out,
        "Overridden:",
        plan.overrides.iter().map(|finding| format!("{}: {finding}", finding.guard)).collect(),
    );
    let expected = text::about(Duration::from_secs(plan.expected.0.as_secs()));
    let expected =
        if plan.expected.0.as_secs() == 0 { "seconds".into() } else { format!("about {expected}") };
    out.push(format!(
        "\n{} in {}; expected duration: {expected}",
        count(plan.nodes.len(), "node"),
        count(plan.wave_count(), "wave")
    ));
    out.iter().flat_map(|lines| lines.split('\n').map(|line| text::clean(line) + "\n")).collect()
}

/// Why the plan is refused, and the words that would override that.
pub fn refusals(plan: &Plan) -> String {
    let mut out = Vec::new();
    for alike in plan.refusals.chunk_by(|a, b| a.guard == b.guard) {
        let guard = alike[0].guard;
        section(
            &mut out,
            &format!("{guard} (override with --allow {guard}):"),
            alike.iter().map(ToString::to_string).collect(),
        );
    }
    format!("refused; nothing was changed\n{}", out.join("\n"))
}

fn stage_lines(stage: &StagePlan, first_wave: usize) -> Vec<String> {
    let verb = if matches!(stage.stage, Stage::Do(_)) { "Step" } else { "Undo step" };
    let mut out = vec![format!("\n{verb} {}: {}", stage.stage.step(), stage.title)];
    let mut moves = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for it in &stage.moves {
        moves
            .entry((it.from, it.to, &it.nodes))
            .or_default()
            .entry(&it.row.server)
            .or_default()
            .push(&it.row.backend);
    }
    for ((from, to, nodes), servers) in moves {
        let rows = servers.values().map(Vec::len).sum::<usize>() * nodes.len();
        let lines = servers.iter().map(|(server, backends)| {
            text::join(backends.iter().map(|backend| format!("{backend}/{server}")), ", ")
        });
        section(
            &mut out,
            &format!("{} -> {}, {} on {}:", from.label(), to.label(), count(rows, "row"), fold(nodes)),
            lines.collect(),
        );
    }
    let Options { interval, parallel_zones, wait, cut_sessions, gates, gate_queries, pause_config, .. } =
        &stage.options;
    let waves = stage
        .waves
        .iter()
        .zip(first_wave..)
        .map(|(wave, number)| format!("{number:>2}. {}: {}", wave.zone, fold(&wave.nodes)));
    section(
        &mut out,
        &format!("Waves, {interval} apart{}:", if *parallel_zones { ", zones side by side" } else { "" }),
        waves.collect(),
    );
    let mut also = Vec::from_iter(
        gates.iter().chain(gate_queries).map(|gate| format!("before each wave, the gate: {gate}")),
    );
    also.extend(wait.map(|wait| format!("each wave waits up to {wait} for its sessions to end")));
    also.extend(cut_sessions.then(|| "sessions still open after the wait are CUT".into()));
    also.extend(pause_config.then(|| "config management is paused first".into()));
    also.extend((!stage.idle.is_empty()).then(|| format!("nothing to change on {}", fold(&stage.idle))));
    section(&mut out, "Also:", also);
    out
}

fn section(out: &mut Vec<String>, title: &str, lines: Vec<String>) {
    if !lines.is_empty() {
        out.push(format!("\n{title}"));
        out.extend(lines.iter().take(MOST_LINES).map(|line| format!("  {}", text::clean(line))));
        out.extend(
            (lines.len() > MOST_LINES)
                .then(|| format!("  and {} more (--json lists all)", lines.len() - MOST_LINES)),
        );
    }
}
