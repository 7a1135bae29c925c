//! The plan as the operator reads it before confirming: on one screen, unless all of it is asked for.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{ONE_SCREEN, shorten};
use crate::{
    model::{
        Guard, Options, Period, Roll, RollKind, Stage,
        range::{by_text, fold},
        text::{self, count},
    },
    plan::{EntryMove, Plan, StagePlan, capacity::RateShift},
};

struct Section {
    title: String,
    lines: Vec<String>,
    /// It is the last to be cut short.
    warns: bool,
}

fn section(title: impl Into<String>, lines: impl IntoIterator<Item = String>) -> Option<Section> {
    let lines = Vec::from_iter(lines);
    (!lines.is_empty()).then(|| Section { title: title.into(), lines, warns: false })
}

/// The plan's sections, and whether they are folded. In a runbook, steps go by the runbook's names.
pub(super) fn body(plan: &Plan, full: bool, is_in_a_runbook: bool) -> (Vec<String>, bool) {
    let height = |sections: &[Section]| 2 + sections.iter().map(|it| 1 + it.lines.len()).sum::<usize>();
    let mut sections = sections(plan, false, is_in_a_runbook);
    let folded = !full
        && (height(&sections) > ONE_SCREEN
            || sections.iter().flat_map(|it| &it.lines).any(|line| line.len() > 400));
    if folded {
        sections = self::sections(plan, true, is_in_a_runbook);
        while height(&sections) > ONE_SCREEN
            && let Some(longest) = sections
                .iter_mut()
                .filter(|it| it.lines.len() > 2)
                .max_by_key(|it| (!it.warns, it.lines.len()))
        {
            longest.lines.remove(longest.lines.len() - 2);
            *longest.lines.last_mut().expect("it had three") = "and more (--full prints all)".into();
        }
    }
    let lines = |Section { title, lines, .. }| {
        [title].into_iter().chain(Vec::into_iter(lines).map(|line| format!("  {line}")))
    };
    (sections.into_iter().flat_map(lines).collect(), folded)
}

pub(super) fn expected(length: Period) -> String {
    match length.0.as_secs() {
        0 => "seconds".into(),
        seconds => format!("about {}", text::about(Duration::from_secs(seconds))),
    }
}

pub fn render(plan: &Plan, full: bool) -> String {
    let (body, folded) = body(plan, full, false);
    let mut out = vec![format!("Fleet {}, change {}", plan.fleet, plan.change)];
    out.extend(
        plan.stages
            .is_empty()
            .then(|| "No wave is left: any holds are checked, and repaired if they have lapsed.".into()),
    );
    out.extend(body);
    let expected = expected(plan.expected);
    let more = if folded { "; --full prints every row" } else { "" };
    out.push(format!(
        "{} in {}; expected duration: {expected}{more}",
        count(plan.nodes.len(), "node"),
        count(plan.wave_count(), "wave")
    ));
    out.iter().map(|line| text::clean(line) + "\n").collect()
}

/// What the prompt repeats: the verb, the zones, the fleet and the change.
pub fn headline(plan: &Plan) -> String {
    let zones: BTreeSet<_> =
        plan.stages.iter().flat_map(|stage| &stage.waves).map(|wave| &wave.zone).collect();
    let verb = match &plan.stages[..] {
        [] => "check and repair".into(),
        [StagePlan { stage: Stage::Undo(_), .. }, ..] => "restore".into(),
        stages => text::join(stages.iter().map(|stage| &stage.title), ", then "),
    };
    let place = if zones.is_empty() { "in".into() } else { format!("in {} of", text::some_of(zones, 4)) };
    format!("About to {verb} {place} fleet {}, change {}.", plan.fleet, plan.change)
}

/// What comes before the plan of a roll's first batch.
pub fn roll(roll: &Roll, full: bool) -> String {
    let mut batches = Vec::from_iter(
        roll.batches
            .iter()
            .zip(1..)
            .map(|(batch, number)| format!("{number}. {}", fold(batch.iter().map(ToString::to_string)))),
    );
    shorten(&mut batches, if full { usize::MAX } else { 12 });
    let place = match roll.kind {
        RollKind::Machines => "here",
        RollKind::Nodes => "on the node",
        RollKind::Reboots => "on the node, and wait for a new boot",
    };
    let head = format!(
        "Roll of {}. While each {}, run {place}: {}",
        count(roll.batches.concat().len(), roll.kind.noun()),
        if roll.options.in_rotation { "serves on" } else { "is out" },
        roll.run
    );
    let lines = [head]
        .into_iter()
        .chain(roll.undo_run.iter().map(|undo| format!("If that or a gate fails, undo it with: {undo}")))
        .chain(batches.iter().map(|line| format!("  {line}")))
        .chain(["The first batch:".into()]);
    lines.map(|line| text::clean(&line) + "\n").collect()
}

/// Why the plan is refused, and the words that would override that.
pub fn refusals(plan: &Plan, full: bool) -> String {
    let mut out = String::from("refused; nothing was changed");
    for alike in plan.refusals.chunk_by(|a, b| a.guard == b.guard) {
        let mut lines = Vec::from_iter(alike.iter().map(ToString::to_string));
        shorten(&mut lines, if full { usize::MAX } else { 5 });
        out += &format!("\n{0} (override with --allow {0}):", alike[0].guard);
        let advice = "to protect such a server, take it out in the same step, or return the others with it";
        lines.extend((alike[0].guard == Guard::Concentration).then(|| advice.into()));
        out.extend(lines.iter().map(|line| format!("\n  {}", text::clean(line))));
    }
    out
}

fn sections(plan: &Plan, folded: bool, is_in_a_runbook: bool) -> Vec<Section> {
    let (mut all, mut first_wave) = (Vec::new(), 1);
    for stage in &plan.stages {
        let title = match (stage.stage, is_in_a_runbook) {
            (Stage::Do(step), false) => format!("Step {step}: {}", stage.title),
            (Stage::Undo(step), false) => format!("Undo step {step}: {}", stage.title),
            (Stage::Do(_), true) => "Moves:".into(),
            (Stage::Undo(_), true) => format!("Undoes {}:", stage.title),
        };
        let lines = [moves(stage, folded), waves(stage, first_wave, folded), conditions(stage)].concat();
        all.push(Some(Section { title, lines, warns: false }));
        first_wave += stage.waves.len();
    }
    all.push(section("Traffic:", traffic(plan, folded)));
    let ramps = plan.ramps.iter().map(|it| {
        format!(
            "{}: {} ({})",
            it.row,
            text::join(it.percent.iter().map(|share| format!("{share}%")), " -> "),
            fold(&it.nodes)
        )
    });
    all.push(section("Share of its backend along the ramp:", ramps));
    all.push(section("Requests a second:", rates(plan, folded)));
    all.push(section("Load on the nodes that stay:", plan.load.clone()));
    let failed = by_text(&plan.unreachable).into_iter().map(|(nodes, why)| format!("{nodes}: {why}"));
    let mut overridden =
        Vec::from_iter(plan.overrides.iter().map(|finding| format!("{}: {finding}", finding.guard)));
    shorten(&mut overridden, if folded { 4 } else { usize::MAX });
    let warnings = [
        section("Counted as failed:", failed),
        section("Overridden:", overridden),
        section("Warnings:", plan.warnings.clone()),
    ];
    all.extend(warnings.map(|it| it.map(|section| Section { warns: true, ..section })));
    all.into_iter().flatten().collect()
}

fn moves(stage: &StagePlan, folded: bool) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for it in &stage.moves {
        alike
            .entry((format!("{} -> {}", it.from.label(), it.to.label()), Some(&it.nodes).filter(|_| !folded)))
            .or_default()
            .push((&it.row, &it.nodes));
    }
    for it in &stage.weights {
        alike
            .entry((format!("weight {} -> {}", it.from, it.to), Some(&it.nodes).filter(|_| !folded)))
            .or_default()
            .push((&it.row, &it.nodes));
    }
    let mut lines = Vec::from_iter(stage.entries.iter().map(|EntryMove { entry, from, to, nodes }| {
        format!("{entry}: {} -> {}, on {}", entry.shown(from), entry.shown(to), fold(nodes))
    }));
    for ((change, _), rows) in alike {
        let nodes: BTreeSet<_> = rows.iter().flat_map(|(_, nodes)| *nodes).collect();
        lines.push(format!(
            "{change}, {} on {}:",
            count(rows.iter().map(|(_, nodes)| nodes.len()).sum(), "row"),
            fold(nodes)
        ));
        let mut by_server = BTreeMap::<_, Vec<_>>::new();
        rows.iter().for_each(|(row, _)| by_server.entry(&row.server).or_default().push(*row));
        match folded {
            true => lines.push(format!("  {}", text::some_of(by_server.keys(), 4))),
            false => lines.extend(by_server.values().map(|rows| format!("  {}", text::join(rows, ", ")))),
        }
    }
    lines
}

fn waves(stage: &StagePlan, first: usize, folded: bool) -> Vec<String> {
    let Options { interval, parallel_zones, .. } = &stage.options;
    let title =
        format!("waves, {interval} apart{}:", if *parallel_zones { ", zones side by side" } else { "" });
    let mut lines = Vec::from_iter((!stage.waves.is_empty()).then_some(title));
    let by_zone = folded && stage.waves.len() > 5;
    let mut number = first;
    for waves in stage.waves.chunk_by(|a, b| by_zone && a.zone == b.zone) {
        let (zone, last) = (&waves[0].zone, number + waves.len() - 1);
        lines.push(match waves {
            [only] => format!("  {number}. {zone}: {}", fold(&only.nodes)),
            _ => format!(
                "  {number} to {last}. {zone}: {}, first {}",
                count(waves.iter().map(|wave| wave.nodes.len()).sum(), "node"),
                fold(&waves[0].nodes)
            ),
        });
        number = last + 1;
    }
    lines
}

fn conditions(stage: &StagePlan) -> Vec<String> {
    let Options { wait, cut_sessions, gates, gate_queries, pause_config, .. } = &stage.options;
    let mut lines = Vec::from_iter(
        gates.iter().chain(gate_queries).map(|gate| format!("before each wave, the gate: {gate}")),
    );
    lines.extend(
        stage
            .options
            .after
            .map(|pause| format!("it begins {pause} after the step before, with the gates running")),
    );
    lines.extend(
        stage
            .shares
            .iter()
            .map(|(share, backends)| format!("the weights give {share} of {}", text::some_of(backends, 4))),
    );
    lines.extend(wait.map(|wait| format!("each wave waits up to {wait} for its sessions to end")));
    let Options { ramp, soak, back_after, .. } = &stage.options;
    lines.extend(ramp.iter().map(|it| {
        format!(
            "servers return at {} of their weight, {} apart",
            text::join(it.shares.iter().map(|share| format!("{share}%")), ", "),
            it.interval
        )
    }));
    lines.extend(
        soak.filter(|soak| !soak.0.is_zero())
            .map(|soak| format!("the gates go on for {soak} after the last wave")),
    );
    lines.extend(back_after.map(|_| "if a gate fails, what this run did is undone".into()));
    lines.extend(cut_sessions.then(|| "sessions still open after the wait are CUT".into()));
    lines.extend(pause_config.then(|| "config management is paused first".into()));
    lines.extend((!stage.idle.is_empty()).then(|| format!("nothing to change on {}", fold(&stage.idle))));
    lines
}

/// When folded, one backend stands for those whose shares move alike.
fn traffic(plan: &Plan, folded: bool) -> Vec<String> {
    let shape =
        |split: &str| Vec::from_iter(split.split(' ').filter(|word| word.ends_with('%')).map(String::from));
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (at, shift) in plan.traffic.iter().enumerate() {
        alike
            .entry(if folded {
                (None, shape(&shift.after), shape(&shift.before), 0)
            } else {
                (Some(&shift.nodes), Vec::new(), Vec::new(), at)
            })
            .or_default()
            .push(shift);
    }
    let (mut lines, mut nodes_named) = (Vec::new(), None);
    for ((nodes, ..), shifts) in alike {
        lines.extend(
            nodes
                .filter(|_| std::mem::replace(&mut nodes_named, nodes) != nodes)
                .map(|nodes| format!("on {}:", fold(nodes))),
        );
        let (shift, backends) = (shifts[0], BTreeSet::from_iter(shifts.iter().map(|shift| &shift.backend)));
        let likewise = if backends.len() > 1 {
            format!(", and {} more alike", backends.len() - 1)
        } else {
            String::new()
        };
        let indent = if folded { "" } else { "  " };
        lines.push(format!(
            "{indent}{}: {} -> {}{}{likewise}",
            shift.backend,
            shift.before,
            shift.after,
            if shift.uncertain { " *" } else { "" }
        ));
    }
    if plan.traffic.iter().any(|shift| shift.uncertain) {
        lines.push(
            "* the first takes all, unless `option allbackups` is set; the config cannot be read".into(),
        );
    }
    lines
}

/// The fullest first.
fn rates(plan: &Plan, folded: bool) -> Vec<String> {
    let mut shifts = Vec::from_iter(&plan.rates);
    let fullness =
        |it: &RateShift| (it.burden.limit.map_or(0.0, |limit| it.burden.after / limit), it.burden.after);
    shifts.sort_by(|a, b| fullness(b).partial_cmp(&fullness(a)).unwrap_or(std::cmp::Ordering::Equal));
    let line = |RateShift { server, node, burden }: &RateShift| {
        let name = server.as_ref().map(AsRef::<str>::as_ref).or(node.as_ref().map(AsRef::as_ref));
        let limit = burden.limit.map(|limit| format!(" of {limit}")).unwrap_or_default();
        format!("{}: {:.0} -> {:.0}{limit}", name.unwrap_or_default(), burden.before, burden.after.max(0.0))
    };
    let mut lines = Vec::from_iter(shifts.into_iter().map(line));
    shorten(&mut lines, if folded { 5 } else { usize::MAX });
    lines
}
