//! Carries out a confirmed plan: takes the change, records the step, rolls the waves, and judges
//! the result by reading every node once more.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Context, Prepared, Refusal,
    error_gate::ErrorGate,
    failure::Failure,
    gates,
    keeper::Keeper,
    pace::{Halt, Pacer, Work},
    prepare::{self, is_shutdown},
    tenure::Tenure,
    visit::Visited,
};
use crate::{
    journal::Ledger,
    model::{
        Activity, Attendance, Closure, Event, GateState, Node, NodeName, Options, Outcome, Record, Sight,
        Stage, StepKind, Summary, text,
    },
    plan::{self, Plan, StagePlan, Wave, guards::Findings, intents, verdict},
};

/// How long a wave waits for its slowest node's fresh read. That node checks its own guards.
const STRAGGLER: Duration = Duration::from_secs(1);
const GATE_RETRY: Duration = Duration::from_secs(5);

pub async fn execute(cx: &Arc<Context>, prepared: Prepared) -> Result<Summary, Refusal> {
    let started = Instant::now();
    let Prepared { plan, change, .. } = &prepared;
    let ledger = cx
        .open_ledger(&change.id, Attendance::Rollout)
        .await
        .map_err(|error| prepare::busy(change, error))?;
    if let Err(refusal) = ledger.exclusively(admit(cx, &ledger, &prepared)).await {
        let _ = ledger.close().await;
        return Err(refusal);
    }
    cx.feed.board(|board| {
        let title = |stage: &StagePlan| format!("{}: {}", stage.stage, stage.title);
        board.run.title = plan.stages.first().map(title).unwrap_or_default();
        board.run.wave = Some((0, plan.wave_count()));
        board.changes.insert(change.id.clone(), change.expires());
        board.nodes.retain(|name, _| change.members.contains_key(name));
        let selected = plan
            .stages
            .iter()
            .flat_map(|stage| stage.idle.iter().chain(stage.waves.iter().flat_map(|wave| &wave.nodes)));
        selected.for_each(|name| board.view(&change.members[name].node).activity = Activity::Waiting);
    });
    let mut tenure = Tenure::begin(
        cx,
        ledger,
        Attendance::Rollout,
        prepared.only,
        plan.stages.first().map(|stage| &stage.options),
    );
    prepared.nodes.iter().for_each(|node| tenure.keep(node));
    let duty = tenure.duty.clone();

    let rollout = Rollout::new(&tenure, &prepared);
    let pacer = Pacer { work: &rollout, steering: &cx.steering, stop: &duty.halt, feed: &cx.feed };
    let halt_if_broken = async {
        duty.ledger.broken().await;
        duty.halt.cancel();
        std::future::pending().await
    };
    let rolled =
        tokio::select! { rolled = pacer.roll(&plan.stages) => rolled, never = halt_if_broken => never };
    let mut summary = rollout.judge(&prepared, rolled).await;
    summary.elapsed_ms = started.elapsed().as_millis() as u64;
    tenure.dismiss().await;
    let restored = duty.ledger.read(|change| change.restoring.is_some() && plan::stages(change).is_empty());
    if restored {
        duty.ledger.record(Event::Closed { how: Closure::Restored, operator: cx.operator.clone() });
    }
    duty.ledger.record(Event::Ended(summary.clone()));
    if let Err(error) = tenure.end().await {
        (summary.outcome, summary.stopped_by) = (Outcome::Incomplete, Some(error.to_string()));
        cx.feed.publish(Some(&change.id), Record::now(Event::Ended(summary.clone())));
    }
    cx.feed.board(|board| board.run.wave = None);
    Ok(summary)
}

/// Checks the claims again, now that no other change can start, and records ours.
async fn admit(cx: &Context, ledger: &Ledger, prepared: &Prepared) -> Result<(), Refusal> {
    let Prepared { plan, change, sights, .. } = prepared;
    if ledger.read(|change| change.revision) != prepared.revision {
        return Err(Refusal::Held(format!(
            "another run changed {} after this plan was made; run the command again",
            change.id
        )));
    }
    let others = cx.catalog.others(&cx.key(&change.id)).await?;
    prepare::no_conflict(&others, change, plan.stages.iter().map(|stage| stage.stage), sights)?;
    for stage in plan.stages.iter().filter(|stage| is_shutdown(change, stage.stage)) {
        let mut findings = Findings::default();
        let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([change]).collect();
        findings.check_shutdown(&cx.inventory(), &plan::nodes_of(change, stage.stage), &changes, sights);
        findings.verdict(&stage.options.allow).map_err(Refusal::Impossible)?;
    }
    let overrides = plan
        .overrides
        .iter()
        .map(|finding| Event::Override { guard: finding.guard, detail: finding.to_string() });
    let warnings = plan.warnings.iter().map(|text| Event::Note { node: None, text: text.clone() });
    let mut left = Vec::new();
    if change.restoring.is_some() {
        // The plan may be minutes old, and a watcher may have been at work meanwhile.
        let suspect = |node: &&Node| {
            let snapshot = sights.get(&node.name).and_then(Sight::snapshot);
            snapshot.is_some_and(|it| !intents::changed_by_others(&change.members[&node.name], it).is_empty())
        };
        for (node, sight) in
            cx.fleet.survey(&Vec::from_iter(prepared.nodes.iter().filter(suspect).cloned())).await
        {
            let found = ledger.read(|change| {
                Some(intents::changed_by_others(change.members.get(&node)?, sight.snapshot()?))
            });
            left.extend(found.into_iter().flatten().map(|(row, found)| (node.clone(), row, found)));
        }
    }
    ledger.record_all(prepared.opening.clone().into_iter().chain(overrides).chain(warnings));
    ledger.record_all(left.into_iter().map(|(node, row, found)| Event::Left { node, row, found }));
    Ok(())
}

struct Failed<'a> {
    stage: &'a StagePlan,
    why: String,
    stops_the_waves: bool,
}

struct Rollout<'a> {
    tenure: &'a Tenure,
    plan: &'a Plan,
    waves_begun: Cell<usize>,
    failed: RefCell<BTreeMap<NodeName, Failed<'a>>>,
    /// A gate or guard that stopped one lane stops them all.
    halted: RefCell<Option<String>>,
    visited: RefCell<Vec<(&'a Keeper, Visited)>>,
    errors: tokio::sync::Mutex<ErrorGate>,
}

impl<'a> Rollout<'a> {
    fn new(tenure: &'a Tenure, prepared: &'a Prepared) -> Self {
        let mut errors = ErrorGate::default();
        // A resumed run answers for what the interrupted one moved.
        for (name, before) in &prepared.change.load_before {
            if let (Some(keeper), Some(Sight::Up(mark))) =
                (tenure.keepers.get(name), prepared.sights.get(name))
            {
                errors.follow(keeper.node(), before.clone(), mark.clone());
            }
        }
        let rollout = Self {
            tenure,
            plan: &prepared.plan,
            waves_begun: Cell::new(0),
            failed: RefCell::default(),
            halted: RefCell::default(),
            visited: RefCell::default(),
            errors: errors.into(),
        };
        for (name, why) in &prepared.plan.unreachable {
            let has_work = |stage: &&StagePlan| {
                plan::nodes_of(&prepared.change, stage.stage).iter().any(|node| node.name == *name)
            };
            if let Some(stage) = prepared.plan.stages.iter().find(has_work) {
                rollout.fail(stage, name, Failure::Incomplete(why.clone()));
            }
        }
        rollout
    }

    fn cx(&self) -> &Context {
        &self.tenure.duty.cx
    }

    fn ledger(&self) -> &Ledger {
        &self.tenure.duty.ledger
    }

    fn fail(&self, stage: &StagePlan, node: &NodeName, failure: Failure) {
        let Some(stage) = self.plan.stages.iter().find(|planned| planned.stage == stage.stage) else {
            return;
        };
        self.ledger().record(Event::Failed {
            stage: stage.stage,
            node: node.clone(),
            error: failure.to_string(),
        });
        self.cx().feed.view(self.tenure.keepers[node].node(), |view| {
            view.activity = Activity::Failed(failure.to_string())
        });
        let stops_the_waves = matches!(failure, Failure::Unsafe(_) | Failure::Store(_));
        self.failed
            .borrow_mut()
            .insert(node.clone(), Failed { stage, why: failure.to_string(), stops_the_waves });
    }

    fn number(&self, wave: &Wave) -> usize {
        self.plan
            .stages
            .iter()
            .flat_map(|stage| &stage.waves)
            .position(|it| std::ptr::eq(it, wave))
            .unwrap_or(0)
            + 1
    }

    async fn gates(&self, options: &Options, wave: &Wave) -> Result<(), String> {
        let (cx, limits) = (self.cx(), self.cx().inventory().gates.clone());
        let environment = [
            ("HAFLEET_CHANGE", self.plan.change.to_string()),
            ("HAFLEET_WAVE", self.number(wave).to_string()),
            ("HAFLEET_WAVES", self.plan.wave_count().to_string()),
            ("HAFLEET_ZONE", wave.zone.to_string()),
        ];
        let followed = limits.builtin && !self.errors.lock().await.nodes().is_empty();
        if !followed && options.gates.is_empty() && options.gate_queries.is_empty() {
            return Ok(());
        }
        cx.feed.board(|board| board.run.gate = GateState::Checking);
        let (started, mut failing) = (Instant::now(), false);
        loop {
            let check = async {
                gates::check(cx, options, &environment).await?;
                let mut errors = self.errors.lock().await;
                tokio::time::sleep(errors.too_soon(limits.window.0) * u32::from(followed)).await;
                let sights = cx.fleet.survey(&if followed { errors.nodes() } else { Vec::new() }).await;
                errors.judge(&limits, &sights)
            };
            let Err(why) = check.await else {
                cx.feed.board(|board| board.run.gate = GateState::Passed);
                self.ledger().record(Event::Gate {
                    passed: true,
                    detail: format!("before wave {}", self.number(wave)),
                });
                return Ok(());
            };
            cx.feed.board(|board| board.run.gate = GateState::Failing(why.clone()));
            if !std::mem::replace(&mut failing, true) {
                self.ledger().record(Event::Gate {
                    passed: false,
                    detail: format!("{why}; retrying for {}", options.gate_timeout),
                });
            }
            let left = options.gate_timeout.0.saturating_sub(started.elapsed());
            if left.is_zero() {
                return Err(format!("a gate still fails after {}: {why}", options.gate_timeout));
            }
            tokio::time::sleep(
                (started.elapsed() / 2).clamp(Duration::from_millis(500), GATE_RETRY).min(left),
            )
            .await;
        }
    }

    async fn guards(&self, stage: &StagePlan, wave: &Wave) -> Result<(), String> {
        let (cx, inventory) = (self.cx(), self.cx().inventory());
        let mut findings = Findings::default();
        if self.ledger().read(|change| is_shutdown(change, stage.stage)) {
            let change = self.ledger().read(Clone::clone);
            let leaving = plan::nodes_of(&change, stage.stage);
            let mut peers = prepare::with_peers(cx, Vec::new(), leaving.iter().copied());
            peers.retain(|node| change.members.get(&node.name).is_none_or(|member| member.outage.is_none()));
            let sights = cx.fleet.survey(&peers).await;
            let others = cx.catalog.others(&self.tenure.duty.key).await.map_err(|error| error.to_string())?;
            let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([&change]).collect();
            findings.check_shutdown(&inventory, &leaving, &changes, &sights);
            // What a shutdown moves is the load on the nodes that stay.
            for node in peers.iter().filter(|node| !self.tenure.keepers.contains_key(&node.name)) {
                cx.fleet.link(node).rest().await;
                cx.feed.board(|board| board.nodes.remove(&node.name));
                if let Sight::Up(snapshot) = &sights[&node.name] {
                    self.errors.lock().await.follow(node, snapshot.backends.clone(), snapshot.clone());
                }
            }
        } else {
            let keepers = || wave.nodes.iter().map(|name| &self.tenure.keepers[name]);
            let reads = keepers()
                .map(|keeper| keeper.link.clone())
                .map(|link| tokio::spawn(async move { link.read().await.is_ok() }));
            let _ = tokio::time::timeout(STRAGGLER, futures::future::join_all(reads)).await;
            for keeper in keepers() {
                let Some(snapshot) = keeper.link.last() else { continue };
                findings.check_rows(
                    &inventory.guards,
                    stage.stage,
                    &keeper.node().name,
                    &snapshot,
                    &keeper.intents(stage.stage, &snapshot),
                );
            }
        }
        findings.verdict(&stage.options.allow)
    }

    /// Unknown is never done: whatever the visits said, every node is read and judged again.
    async fn judge(&self, prepared: &Prepared, rolled: Result<(), Halt>) -> Summary {
        let cx = self.cx();
        let mut nodes = self.ledger().read(|change| cx.members(change));
        nodes.retain(|node| match prepared.judged {
            Some(step) => prepared.change.step(step).pending.contains(&node.name),
            None => {
                self.tenure.keepers.contains_key(&node.name)
                    || (rolled.is_ok() && !prepared.change.members[&node.name].rows.is_empty())
            }
        });
        let failed: BTreeMap<_, _> =
            self.failed.borrow().iter().map(|(name, failed)| (name.clone(), failed.why.clone())).collect();
        let look = async |node: &Node| {
            let link = cx.fleet.link(node);
            let sight = match (self.tenure.keepers.get(&node.name), failed.get(&node.name)) {
                (_, Some(why)) => return Some((node.name.clone(), why.clone())),
                _ if self.tenure.duty.halt.is_cancelled() => cx
                    .feed
                    .board(|board| board.view(node).sight.clone())
                    .unwrap_or(Sight::Unknown("not read".into())),
                (Some(keeper), _) if keeper.member(|member| member.outage.is_none()) => super::link::sight(
                    &keeper.converge(super::reconcile::Look::Fresh).await.map(|pass| pass.snapshot),
                ),
                _ => link.look().await,
            };
            let problem =
                self.ledger().read(|change| verdict::problem(change, node, &sight, prepared.judged));
            problem.map(|problem| (node.name.clone(), problem))
        };
        let problems: BTreeMap<_, _> =
            futures::future::join_all(nodes.iter().map(look)).await.into_iter().flatten().collect();
        let (outcome, stopped_by) = match rolled {
            Err(Halt::Stopped(why)) => (Outcome::Incomplete, Some(why)),
            _ if self.tenure.duty.halt.is_cancelled() => (Outcome::Interrupted, None),
            _ if problems.is_empty() => (Outcome::Done, None),
            _ => (Outcome::Incomplete, None),
        };
        let visited = self.visited.take();
        let count =
            async |(keeper, Visited { taken_out, .. }): &(&Keeper, Visited)| match taken_out.is_empty() {
                true => (0, Some(0)),
                false => {
                    let on_old_workers =
                        keeper.duty.unless_halted(keeper.old_sessions(taken_out)).await.flatten();
                    (keeper.sessions(taken_out), on_old_workers.ok().flatten())
                }
            };
        let sessions = futures::future::join_all(visited.iter().map(count)).await;
        Summary {
            outcome,
            nodes: nodes.len(),
            rows_changed: visited.iter().map(|(_, visited)| visited.changed).sum(),
            sessions: sessions.iter().map(|(current, old)| current + old.unwrap_or(0)).sum(),
            old_workers_counted: sessions.iter().all(|(_, old)| old.is_some()),
            elapsed_ms: 0,
            stopped_by,
            problems,
        }
    }
}

impl Work for Rollout<'_> {
    async fn admit(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt> {
        let admitted = async {
            self.gates(&stage.options, wave).await?;
            self.guards(stage, wave).await
        };
        admitted.await.map_err(|why| Halt::Stopped(self.halted.borrow_mut().insert(why).clone()))
    }

    fn begin(&self, stage: &StagePlan, wave: &Wave) {
        let of = self.plan.wave_count();
        self.waves_begun.set(self.waves_begun.get() + 1);
        self.cx().feed.board(|board| {
            board.run.title = format!("{}: {}", stage.stage, stage.title);
            board.run.wave = Some((self.waves_begun.get(), of));
            board.run.interval = stage.options.interval.0;
        });
        self.ledger().record(Event::Wave {
            stage: stage.stage,
            zone: wave.zone.clone(),
            number: self.number(wave),
            of,
            nodes: wave.nodes.clone(),
        });
    }

    async fn visit(&self, stage: &StagePlan, node: &NodeName) {
        // A node that failed one stage keeps what a later one would take away, such as its canary.
        if self.failed.borrow().contains_key(node) {
            return;
        }
        let keeper = &self.tenure.keepers[node];
        keeper.working("reading");
        match keeper.visit(stage.stage, &stage.options).await {
            Ok(visited) => {
                let (changed, sessions) = (visited.changed, keeper.sessions(&visited.taken_out));
                self.ledger().record(Event::Done {
                    stage: stage.stage,
                    node: node.clone(),
                    changed,
                    sessions,
                });
                let mut later = self
                    .plan
                    .stages
                    .iter()
                    .skip_while(|it| it.stage != stage.stage)
                    .skip(1)
                    .flat_map(|it| &it.waves);
                let activity = if later.any(|wave| wave.nodes.contains(node)) {
                    Activity::Waiting
                } else {
                    Activity::Done
                };
                self.cx().feed.view(keeper.node(), |view| view.activity = activity);
                self.visited.borrow_mut().push((keeper, visited));
                let Some(mark) = keeper.link.last() else { return };
                let before = self.ledger().read(|change| {
                    match (stage.stage, change.step(stage.stage.step()).step.kind) {
                        (Stage::Undo(_), StepKind::Shutdown) => Some(mark.backends.clone()),
                        _ => change.load_before.get(node).filter(|_| changed > 0).cloned(),
                    }
                });
                if let Some(before) = before {
                    self.errors.lock().await.follow(keeper.node(), before, mark);
                }
            }
            Err(Failure::Interrupted) => {}
            Err(failure) => self.fail(stage, node, failure),
        }
    }

    fn blocked(&self, options: &Options) -> Option<String> {
        let failed = self.failed.borrow();
        let unsafe_node = failed
            .iter()
            .find(|(_, failed)| failed.stops_the_waves)
            .map(|(node, _)| format!("it is not safe to go on after {node}"));
        let over = || {
            format!(
                "{} failed; --max-failures is {}",
                text::count(failed.len(), "node"),
                options.max_failures
            )
        };
        self.halted
            .borrow()
            .clone()
            .or(unsafe_node)
            .or_else(|| (failed.len() > options.max_failures).then(over))
    }

    async fn retry(&self) {
        let again = self.failed.take();
        futures::future::join_all(again.iter().map(|(node, failed)| self.visit(failed.stage, node))).await;
    }
}
