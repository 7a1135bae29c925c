//! Plans every step of a runbook from one read of the fleet, each from the state that the earlier ones will leave.

mod needs;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Context, Refusal, every_word_matches,
    prepare::{self, Drafts, Survey, ToRead},
};
use crate::{
    change::{Change, RunbookProgress},
    decide::{
        idle,
        verdict::{self, Observed, Problem, Scope, traffic},
    },
    model::{
        Action, Event, Footprint, Instruction, Node, NodeName, Period, Roll, RowFilter, Runbook, StepKind,
        StepState, Words, range, text,
    },
    plan::{
        Plan,
        runbook::{RunbookPlan, StepPlan, WayBack},
        suppose::Supposed,
    },
    program::{self, runbook::Turn},
};

pub struct Forecast {
    pub plan: RunbookPlan,
    /// Another change has something that a step wants.
    pub meets_a_claim: bool,
}

/// `change` has `runbook` at its first step. Nothing is written.
pub async fn forecast(cx: &Context, change: Change, runbook: &Runbook) -> Result<Forecast, Refusal> {
    let (selected, nodes) = nodes_of(cx, &change, runbook);
    let selected = selected.iter().map(|node| (&node.name, node)).collect();
    let to_read = ToRead {
        change: &change,
        nodes: &nodes,
        selected,
        steps: Vec::new(),
        adds_steps: true,
        is_first: true,
    };
    let read = futures::future::join(Survey::read(cx, to_read), needs::of_each_step(cx, runbook));
    let (survey, needs) = cx.stop.run_until_cancelled(Box::pin(read)).await.ok_or(Refusal::Interrupted)?;
    let (fleet, id, mut steps, mut meets_a_claim) =
        (change.fleet.clone(), change.id.clone(), Vec::new(), false);
    let mut ahead =
        Ahead { cx, survey: survey?, supposed: Supposed::new(change, cx.clock.now()), is_certain: true };
    for lacks in needs {
        let Some(progress) = ahead.supposed.change.runbook().cloned() else { break };
        let mut step = StepPlan {
            name: progress.in_hand().name.clone(),
            text: progress.in_hand().text.clone(),
            roll: None,
            plan: None,
            refusals: lacks.refusals,
            warnings: lacks.warnings,
            expected: Period::secs(0),
            way_back: WayBack::default(),
            touches: Footprint::default(),
        };
        if let Err(refusal) = Box::pin(ahead.plan(&progress, &mut step)).await {
            meets_a_claim |= matches!(refusal, Refusal::Claimed(_));
            step.refusals.push(refusal.cause());
        }
        ahead.supposed.record(program::runbook::record(&progress, StepState::Done, &cx.operator));
        steps.push(StepPlan { way_back: WayBack::of(&ahead.supposed.change), ..step });
    }
    let (name, params) = (runbook.name.clone(), runbook.params.clone());
    Ok(Forecast { plan: RunbookPlan { fleet, change: id, runbook: name, params, steps }, meets_a_claim })
}

/// The nodes that a step may write to, and all that have to be read.
fn nodes_of(cx: &Context, change: &Change, runbook: &Runbook) -> (Vec<Node>, Vec<Node>) {
    let inventory = cx.inventory();
    let newcomers = change.newcomers(inventory.nodes.values()).into_iter().map(|(_, node)| node);
    let members = change.members.values().map(|it| inventory.nodes.get(&it.node.name).unwrap_or(&it.node));
    let (mut selected, mut leaving, mut others) =
        (Vec::from_iter(members.chain(newcomers).cloned()), Vec::new(), Vec::new());
    for step in &runbook.steps {
        match (&step.action, step.action.selection()) {
            (_, Some((select, takes_nodes_out))) => {
                selected = cx.with_peers([selected, inventory.select(select)].concat(), []);
                leaving.extend(inventory.select(select).into_iter().filter(|_| takes_nodes_out));
            }
            (Action::Only { instruction: Instruction::Check { no_traffic, .. } }, _)
                if !no_traffic.is_empty() =>
            {
                others = inventory.nodes.values().cloned().collect()
            }
            _ => {}
        }
    }
    (selected.clone(), cx.with_peers([selected, others].concat(), &leaving))
}

/// The fleet and the change, as the steps so far will leave them.
struct Ahead<'a> {
    cx: &'a Context,
    survey: Survey,
    supposed: Supposed,
    /// No command and no operator has had a chance to change the fleet.
    is_certain: bool,
}

impl Ahead<'_> {
    async fn plan(&mut self, progress: &RunbookProgress, step: &mut StepPlan) -> Result<(), Refusal> {
        match &progress.in_hand().action {
            Action::Only { instruction: Instruction::Check { holding, no_traffic } } => {
                return self.check(*holding, no_traffic, step);
            }
            Action::Only { instruction: Instruction::Wait { length } } => step.expected = *length,
            Action::Only { .. } => self.is_certain = false,
            _ => return self.plan_move(progress, step).await,
        }
        Ok(())
    }

    async fn plan_move(&mut self, progress: &RunbookProgress, step: &mut StepPlan) -> Result<(), Refusal> {
        let (cx, change) = (self.cx, &self.supposed.change);
        let order = program::runbook::roll_to_cut(change, progress);
        let cut = order.map(|order| prepare::cut_by(cx, order, &self.survey.observations)).transpose()?;
        step.roll = cut.as_ref().map(|cut| cut.roll.clone());
        let turn = Turn {
            now: cx.clock.now(),
            operator: &cx.operator,
            is_first: false,
            flags: &|own| own,
            confirmed: None,
            cut,
        };
        let program = program::runbook::step(change, progress, turn)?;
        let drafts = Drafts::new(cx, change.clone(), &program, true);
        let planned = async {
            for draft in drafts.all() {
                draft.note_touches(&self.survey.observations, &mut step.touches);
                prepare::possible(&cx.inventory(), &draft.change, &draft.stages, &draft.nodes())?;
            }
            drafts.plan(cx, &self.survey, &program).await
        };
        let planned = planned.await;
        // Even after a refusal, so that the later steps are judged as they are meant.
        match step.roll {
            Some(_) => self.supposed.record(Event::Restored { operator: String::new() }),
            None => self.supposed.after_move(
                drafts.first.change,
                &drafts.first.stages,
                &mut self.survey.observations,
            ),
        }
        let plan = planned?;
        if matches!(&progress.in_hand().action, Action::Hold { ask, .. } if ask.kind == StepKind::Ready) {
            if self.is_certain { &mut step.refusals } else { &mut step.warnings }
                .extend(self.kept_by_tracking());
        }
        step.refusals.extend(plan.refusals.iter().map(|it| format!("{it}; --allow {} overrides", it.guard)));
        step.expected = step.roll.as_ref().map_or(plan.expected, |roll| length_of(roll, &plan));
        step.plan = Some(plan);
        Ok(())
    }

    /// The rows that a `ready` leaves out, since they track one that is.
    fn kept_by_tracking(&self) -> BTreeSet<String> {
        let change = &self.supposed.change;
        let problems = change.members.iter().filter_map(|(node, member)| {
            let seen = Observed::of_worker(self.survey.observations.get(node)?.clone());
            Some(verdict::problems(change, &Scope::whole(), member, &seen))
        });
        problems
            .flatten()
            .filter(|it| matches!(it, Problem::Tracks { .. }))
            .map(|it| it.to_string())
            .collect()
    }

    /// What can be told now of a `verify`.
    fn check(&self, holding: bool, no_traffic: &Words, step: &mut StepPlan) -> Result<(), Refusal> {
        let (change, seen) = (&self.supposed.change, &self.survey.observations);
        if holding && !change.holds() {
            step.refusals.push("--holding would fail: nothing is held by then".into());
        }
        let undone = range::fold(change.undone().map(|(node, _)| node).filter(|_| holding && change.holds()));
        step.refusals.extend(
            (!undone.is_empty()).then(|| format!("--holding would fail: {undone} is restored by then")),
        );
        if no_traffic.is_empty() {
            return Ok(());
        }
        let is_shut_down = |node: &NodeName| {
            self.survey.others.iter().map(AsRef::as_ref).chain([change]).any(|it| it.claims_node(node))
        };
        let unread = seen.iter().filter(|(node, _)| !is_shut_down(node));
        let nodes = BTreeMap::from_iter(
            unread.filter_map(|(node, it)| Some((node.clone(), it.problem()?.to_owned()))),
        );
        if !nodes.is_empty() {
            return Err(Refusal::Preflight { nodes, advice: "" });
        }
        every_word_matches(no_traffic, seen.values())?;
        let filter = RowFilter::joined(no_traffic.iter().map(|(_, filter)| filter));
        let (mut servers, mut nodes) = (BTreeSet::new(), BTreeSet::new());
        for (node, snapshot) in seen.iter().filter_map(|(node, it)| Some((node, it.snapshot()?))) {
            let named = snapshot.rows.iter().filter(|(id, row)| filter.matches(id, row.address()));
            for id in idle::with_trackers(&named.map(|(id, _)| id.clone()).collect(), snapshot) {
                if snapshot.rows.get(&id).is_some_and(|row| traffic::is_active(&id, row, snapshot)) {
                    servers.insert(id.server);
                    nodes.insert(node);
                }
            }
        }
        let found =
            format!("{} would still take requests on {}", text::some_of(&servers, 3), range::fold(nodes));
        if self.is_certain { &mut step.refusals } else { &mut step.warnings }
            .extend((!servers.is_empty()).then_some(found));
        Ok(())
    }
}

/// Each batch is taken to be like the first.
fn length_of(roll: &Roll, first: &Plan) -> Period {
    let (options, batches) = (&roll.options, roll.batches.len() as u32);
    let ramp = options.ramp.iter().map(|it| it.interval.0 * it.shares.len() as u32);
    let batch = first.expected.0 * 2 + ramp.chain(options.soak.map(|it| it.0)).sum::<std::time::Duration>();
    Period(batch * batches + options.interval.0 * batches.saturating_sub(1))
}
