//! Reads format 1 as today's. It kept states, weights and ramps apart, and had no programs: a roll
//! and a drill were steps with a `purpose`.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Result, Value as Json, json};

use super::stored::{Form, Stored};
use crate::{
    change::{Change, Hold, Holds, JobProgress, Lifecycle, Run},
    decide::{intents, weights},
    model::{
        Admin, Agent, Event, Field, HoldId, Instruction, Intent, Job, JobKind, NodeName, Outcome, Record,
        Roll, RowCondition, RowId, RunEnd, Stage, Step, StepNo, Value, Weight, Worker,
    },
    program,
};

fn read<T: Stored>(json: &Json) -> Result<T> {
    Form::<T>::deserialize(json).map(T::load)
}

fn items(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().into_iter().flatten()
}

fn by_row(json: &Json) -> Result<Vec<(RowId, &Json)>> {
    json.as_object().into_iter().flatten().map(|(row, it)| Ok((read(&json!(row))?, it))).collect()
}

/// Gives a step today's keys, and returns its purpose.
fn rename_in_step(step: &mut Json) -> Result<Option<JobKind>> {
    let purpose = read(&step["options"]["purpose"])?;
    let Some(step) = step.as_object_mut() else { return Ok(None) };
    step.insert("under_command".into(), json!(purpose == Some(JobKind::Roll)));
    step.remove("spared").map(|rows| step.insert("except_rows".into(), rows));
    Ok(purpose)
}

fn drill(step: &Step) -> Arc<Job> {
    Arc::new(Job {
        kind: JobKind::Drill,
        instructions: program::drill::instructions(step.ask.clone()),
        undoes: false,
    })
}

fn roll(roll: &Roll) -> Arc<Job> {
    Arc::new(Job { kind: JobKind::Roll, instructions: program::roll::instructions(roll), undoes: false })
}

/// Where a roll stands in its batch: out or on its way out, coming back, and back.
fn places(progress: &JobProgress) -> [usize; 3] {
    let is_it = |it: &Instruction| it.batch().is_some_and(|batch| batch.number == progress.batches_done + 1);
    let run = progress.job.instructions.iter().position(is_it);
    run.map_or([progress.job.instructions.len(); 3], |run| [run - 1, run + 1, run + 4])
}

/// A baseline that was the config's follows the config.
fn found_weight(weight: u32, configured: u32) -> Value {
    Value::Weight(if weight == configured { Weight::CONFIGURED } else { Weight::Exactly(weight) })
}

/// Only the number was recorded. The step knows whether it was a share.
fn asked_weight(change: &Change, step: StepNo, weight: u32, configured: u32) -> Value {
    let asked = change.has_step(step).then(|| change.step(step).step.weight).flatten();
    Value::Weight(asked.filter(|asked| asked.of(configured) == weight).unwrap_or(Weight::Exactly(weight)))
}

fn only_weight(configured_weight: u32) -> RowCondition {
    RowCondition { failing: false, config_disabled: false, share: 0, address: None, configured_weight }
}

fn ramp(row: &RowId, point: &Json) -> Result<Intent> {
    let full = read(&point["full"])?;
    Ok(weights::ramp_to(row, only_weight(full), Weight::Exactly(full), read(&point["share"])?))
}

fn state(stage: Stage, it: &Json) -> Result<Vec<Intent>> {
    let [baseline, from, to] =
        [&it["before"]["admin"], &it["from"], &it["to"]].map(|it| read(it).map(Value::State));
    let state = Intent {
        back_to: read(&it["back_to"])?,
        ..Intent::new(&read(&it["row"])?, read(&it["before"])?, baseline?, from?, to?)
    };
    let stays_out =
        state.to.admin() != Admin::Ready && (matches!(stage, Stage::Do(_)) || state.back_to.is_some());
    let agent = (it["mute_agent"] == true)
        .then(|| intents::agent(&state, if stays_out { Agent::Disabled } else { Agent::Enabled }));
    Ok([state].into_iter().chain(agent).collect())
}

fn weighing(change: &Change, stage: Stage, it: &Json) -> Result<Intent> {
    let (configured, back_to) = (read(&it["configured"])?, read::<Option<StepNo>>(&it["back_to"])?);
    let baseline = found_weight(read(&it["baseline"])?, configured);
    let to = match back_to.map_or(stage, Stage::Do) {
        Stage::Do(step) => asked_weight(change, step, read(&it["to"])?, configured),
        Stage::Undo(_) => baseline,
    };
    Ok(Intent { back_to, ..Intent::new(&read(&it["row"])?, only_weight(configured), baseline, baseline, to) })
}

/// The records that one of format 1 stands for. `change` is as it was before it.
pub fn records(line: &str, change: &Change) -> Result<Vec<Record>> {
    let mut json: Json = serde_json::from_str(line)?;
    let (at, kind): (Timestamp, String) = (read(&json["at"])?, read(&json["event"])?);
    let purpose =
        if kind == "step" { rename_in_step(&mut json["step"])? } else { read(&json["options"]["purpose"])? };
    let node = || read::<NodeName>(&json["node"]);
    let holds = |field: &dyn Fn(&RowId) -> Field| {
        items(&json["rows"])
            .map(|row| read(row).map(|row| HoldId::new(&row, field(&row))))
            .collect::<Result<Vec<_>>>()
    };
    let intent = |rows| {
        Ok(Event::Intent {
            stage: read(&json["stage"])?,
            node: node()?,
            worker: read(&json["worker"])?,
            rows,
            load: read(&json["load"])?,
        })
    };
    let stage = || read::<Stage>(&json["stage"]);
    let event = match &kind[..] {
        "intent" => {
            intent(items(&json["rows"]).map(|it| state(stage()?, it)).collect::<Result<Vec<_>>>()?.concat())?
        }
        "weighing" => {
            intent(items(&json["rows"]).map(|it| weighing(change, stage()?, it)).collect::<Result<_>>()?)?
        }
        "ramp" => Event::Intent {
            stage: Stage::Do(read(&json["step"])?),
            node: node()?,
            worker: Worker { pid: 0, started_us: 0 },
            rows: by_row(&json["rows"])?
                .iter()
                .map(|(row, point)| ramp(row, point))
                .collect::<Result<_>>()?,
            load: BTreeMap::new(),
        },
        "settled" => Event::Settled {
            node: node()?,
            holds: [holds(&|_| Field::State)?, holds(&|_| Field::Agent)?].concat(),
        },
        "weighed" => {
            let known = change.holds_on(&node()?);
            Event::Settled {
                node: node()?,
                holds: holds(&|row| {
                    known.and_then(|it| it.weight_of(row)).map_or(Field::Weight, Hold::field)
                })?,
            }
        }
        "vacated" => Event::MovedOn { node: node()?, holds: holds(&|_| Field::State)? },
        "left" => Event::Left {
            node: node()?,
            hold: HoldId::new(&read(&json["row"])?, Field::State),
            found: Value::State(read(&json["found"])?),
        },
        _ => read::<Record>(&json)?.event,
    };
    Ok(with_its_job(event, purpose, change).into_iter().map(|event| Record { at, event }).collect())
}

/// Adds what the event says of a job's program and position.
fn with_its_job(event: Event, purpose: Option<JobKind>, change: &Change) -> Vec<Event> {
    let given_up = |why: &str| Event::GivenUp { why: why.into() };
    let way_back =
        change.job.as_ref().and_then(|it| it.job.way_back().filter(|way_back| it.position < *way_back));
    match (&event, change.roll().map(places), way_back) {
        (Event::Roll { roll: made_from }, ..) => vec![event.clone(), Event::Job { job: roll(made_from) }],
        (Event::Step { step }, ..) if purpose == Some(JobKind::Drill) => {
            vec![Event::Job { job: drill(step) }, event]
        }
        (Event::Step { .. }, Some([next, ..]), _) | (Event::BatchDone { .. }, Some([.., next]), _) => {
            vec![event, Event::Position { next }]
        }
        (Event::Restore { .. }, Some([_, next, _]), _) if purpose == Some(JobKind::Roll) => {
            vec![Event::Position { next }, event]
        }
        (Event::Restore { .. }, Some(_), _) => vec![given_up("it was restored"), event],
        (Event::Restore { .. }, _, Some(_)) => vec![given_up("its run had died"), event],
        (Event::Ended(out), _, Some(next)) if out.outcome == Outcome::Done => {
            vec![event, Event::Position { next }]
        }
        (Event::Ended(out), _, Some(_)) => {
            vec![event.clone(), given_up(&out.stopped_by.clone().unwrap_or(out.outcome.to_string()))]
        }
        _ => vec![event],
    }
}

/// The change in a `carried` record.
pub fn carried(line: &str) -> Result<Change> {
    let old = serde_json::from_str::<Json>(line)?.get_mut("change").map(Json::take).unwrap_or_default();
    let (mut new, mut purpose) = (old.as_object().cloned().unwrap_or_default(), None);
    new.remove("unwound").map(|steps| new.insert("to_reapply".into(), steps));
    for progress in
        new.get_mut("steps").and_then(Json::as_array_mut).into_iter().flatten().filter(|it| it.is_object())
    {
        progress["ended"] = progress["retired"].take();
        purpose = rename_in_step(&mut progress["step"])?;
    }
    for member in
        new.get_mut("members").and_then(Json::as_object_mut).into_iter().flat_map(|it| it.values_mut())
    {
        member.as_object_mut().map(|member| member.insert("holds".into(), json!([])));
    }
    let mut change: Change = read(&Json::Object(new))?;
    for name in Vec::from_iter(change.members.keys().cloned()) {
        let holds = carried_holds(&change, &old["members"][name.as_ref()])?;
        change.members.entry(name).and_modify(|member| member.holds = holds);
    }
    change.was_a_job = purpose.is_some();
    change.job = carried_job(&change, &old["roll"], purpose)?;
    Ok(change)
}

fn carried_holds(change: &Change, member: &Json) -> Result<Holds> {
    let mut all = Vec::new();
    for (row, it) in by_row(&member["rows"])? {
        let state = Hold {
            baseline: Value::State(read(&it["admin"]["baseline"])?),
            want: Value::State(read(&it["admin"]["want"])?),
            from: read::<Option<_>>(&it["from"])?.map(Value::State),
            before: read(&it["before"])?,
            owner: read(&it["admin"]["owner"])?,
            last_step: read(&it["last_step"])?,
            earlier: read::<Option<(_, _)>>(&it["earlier"])?.map(|(step, state)| (step, Value::State(state))),
            lifecycle: read(&it["lifecycle"])?,
            passes: false,
        };
        if let Some(want) = read::<Option<Agent>>(&it["agent"]["want"])? {
            let (on, is_let_go) = (Value::Agent(Agent::Enabled), want == Agent::Enabled);
            let lifecycle = if is_let_go { Lifecycle::Restoring } else { state.lifecycle };
            let from = (is_let_go || state.from.is_some()).then_some(on);
            all.push((
                row.clone(),
                Hold { baseline: on, want: Value::Agent(want), from, earlier: None, lifecycle, ..state },
            ));
        }
        all.push((row, state));
    }
    for (row, it) in by_row(&member["weights"])? {
        let (configured, last_step, lifecycle) =
            (read(&it["configured"])?, read(&it["last_step"])?, read(&it["lifecycle"])?);
        let baseline = found_weight(read(&it["weight"]["baseline"])?, configured);
        let asked = |(step, weight)| (step, asked_weight(change, step, weight, configured));
        let is_undone = matches!(lifecycle, Lifecycle::Restoring | Lifecycle::Restored);
        let weight = Hold {
            baseline,
            want: if is_undone { baseline } else { asked((last_step, read(&it["weight"]["want"])?)).1 },
            from: (it["read_back"] != true).then_some(baseline),
            before: only_weight(configured),
            owner: read(&it["weight"]["owner"])?,
            last_step,
            earlier: read::<Option<_>>(&it["earlier"])?.map(asked),
            lifecycle,
            passes: false,
        };
        all.push((row, weight));
    }
    for (row, it) in by_row(&member["ramps"])? {
        let mut hold = Hold::intended(Stage::Do(read(&it["step"])?), &ramp(&row, &it["point"])?, None);
        hold.from.take_if(|_| it["read_back"] == true);
        all.push((row, hold));
    }
    Ok(all.into_iter().collect())
}

fn carried_job(change: &Change, old: &Json, purpose: Option<JobKind>) -> Result<Option<JobProgress>> {
    let began = change.live_steps().next().map_or(change.last_step(), |it| it.step.number);
    if old.is_null() {
        let last = change.steps.last().filter(|_| purpose == Some(JobKind::Drill) && change.closed.is_none());
        return Ok(last.map(|last| JobProgress::new(drill(&last.step), began)));
    }
    let mut progress = JobProgress {
        batches_done: read(&old["done"])?,
        ..JobProgress::new(roll(&read(&old["roll"])?), began)
    };
    let [out, back, _] = places(&progress);
    progress.position = if change.restoring.is_some() { back } else { out };
    for batch in progress.job.clone().batches().take(progress.batches_done + 1) {
        for target in &batch.targets {
            let ran = read::<Option<(RunEnd, Option<String>)>>(&old["runs"][target.to_string()])?;
            let ran = ran.or((batch.number <= progress.batches_done).then_some((RunEnd::Succeeded, None)));
            progress.runs.extend(ran.map(|(end, boot)| {
                (target.to_string(), Run { target: target.clone(), end, boot, mark: None })
            }));
        }
    }
    Ok(Some(progress))
}
