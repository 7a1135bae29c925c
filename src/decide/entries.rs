//! What a stage means for a node's map and ACL entries, and the commands and pins that they need.

use std::collections::{BTreeMap, BTreeSet};

use super::verdict::{Problem, Scope};
use crate::{
    change::{Change, EntryHold, Lifecycle, Member},
    model::{
        Command, EntryCondition, EntryId, EntryIntent, Event, Intent, NodeName, Place, Snapshot, Stage,
        StepNo, TableKind, Tables, Values,
        entry::{EntryWrite, Found, Line, NoTable, check_text},
    },
};

fn found<'a>(id: &EntryId, snapshot: &'a Snapshot) -> Option<(&'a Found, Option<&'a Vec<Line>>)> {
    let tables = snapshot.tables.as_ref()?;
    Some((tables.found.get(id)?, tables.lines.get(&id.table)))
}

/// Whether the config no longer has the entry's table.
fn is_gone(id: &EntryId, snapshot: &Snapshot) -> bool {
    snapshot.tables.as_ref().is_some_and(|it| it.listed.iter().all(|table| table.file != id.table))
}

/// Whether lines with these `values` are what a step has asked for.
pub fn are_as_asked(values: &Values, asked: &Values) -> bool {
    values.is_empty() == asked.is_empty() && values.iter().all(|it| Some(it) == asked.first())
}

/// On the way back every line counts, if all are known.
fn stands(id: &EntryId, hold: &EntryHold, snapshot: &Snapshot) -> Option<bool> {
    let (Found { values, .. }, lines) = found(id, snapshot)?;
    Some(match (hold.lifecycle, lines) {
        (Lifecycle::Live | Lifecycle::Released, _) => are_as_asked(values, &hold.want),
        (_, Some(_)) => *values == hold.want,
        (_, None) => values.first() == hold.want.first(),
    })
}

fn places(id: &EntryId, snapshot: &Snapshot) -> Vec<Place> {
    let Some((Found { is_ordered: true, .. }, Some(lines))) = found(id, snapshot) else { return Vec::new() };
    let place = |(index, _)| Place {
        index,
        next: lines[index..].iter().find(|it: &&Line| it.key != id.key).map(|it| it.key.clone()),
    };
    lines.iter().enumerate().filter(|(_, line)| line.key == id.key).map(place).collect()
}

pub fn intents(change: &Change, stage: Stage, node: &NodeName, snapshot: &Snapshot) -> Vec<EntryIntent> {
    let Some(member) = change.members.get(node) else { return Vec::new() };
    let step = stage.step();
    if stage == Stage::Undo(step) {
        let undo = |(id, hold): (&EntryId, &EntryHold)| {
            let stays =
                |(step, _): &(StepNo, _)| !change.is_restoring(node) && !change.is_turning_back(*step);
            let (back_to, to) = hold.earlier.clone().filter(stays).unzip();
            let (before, baseline) = (hold.before.clone(), hold.baseline.clone());
            Intent {
                back_to,
                ..Intent::new(id, before, baseline.clone(), hold.want.clone(), to.unwrap_or(baseline))
            }
        };
        let undone = member.entries.0.iter().filter(|(_, hold)| change.undone_with(node, hold) == Some(step));
        return undone.map(undo).collect();
    }
    let forward = || {
        let ask = change.step(step).step.entry.as_ref()?;
        let id = snapshot.tables.as_ref()?.resolve(&ask.id).ok()?;
        let now = &found(&id, snapshot).filter(|_| change.entry_decider(node, &id) == Some(step))?.0.values;
        let (before, baseline) = match member.entries.0.get(&id).filter(|it| it.is_live()) {
            Some(hold) => (hold.before.clone(), hold.baseline.clone()),
            None => {
                let (worker, places, pinned) = (snapshot.worker, places(&id, snapshot), member.node.pin_maps);
                (EntryCondition { worker, places, pinned, in_file: None }, now.clone())
            }
        };
        Some(Intent::new(&id, before, baseline, now.clone(), ask.values()))
    };
    Vec::from_iter(forward())
}

/// Whether the intent changes the entry.
pub fn moves(intent: &EntryIntent, stage: Stage) -> bool {
    match stage {
        Stage::Do(_) => !are_as_asked(&intent.from, &intent.to),
        Stage::Undo(_) => intent.from != intent.to,
    }
}

/// Why the step cannot be carried out on the node, or not be undone. One that lacks the table is only passed over.
pub fn obstacle(change: &Change, step: StepNo, member: &Member, snapshot: &Snapshot) -> Option<String> {
    let (ask, tables) = change.step(step).step.entry.as_ref().zip(snapshot.tables.as_ref())?;
    let id = match tables.resolve(&ask.id) {
        Err(NoTable::Unknown { .. }) => return None,
        Err(why) => return Some(why.to_string()),
        Ok(id) => id,
    };
    let (now, lines) = found(&id, snapshot)?;
    let is_an_address = id.key.parse::<std::net::IpAddr>().is_ok() || id.key.parse::<ipnet::IpNet>().is_ok();
    let cannot_return =
        now.values.iter().any(|it| id.kind == TableKind::Map && check_text("value", it).is_err());
    if let Some(twin) = &now.twin {
        return Some(format!(
            "{id} is the same as {twin:?} there; a key has to have one spelling, and be given so"
        ));
    }
    Some(match (&ask.value, &now.answered_by) {
        _ if member.node.pin_maps && !(member.node.has_shell() && id.table.starts_with('/')) => {
            format!("`pin_maps` needs a shell on the node and a whole path, and the config has {}", id.table)
        }
        _ if cannot_return => format!("{id} has a value that no command could restore"),
        (Some(_), _) if now.is_by_address && now.values.is_empty() && !is_an_address => {
            format!("{id} is no IP address or CIDR block")
        }
        (Some(_), Some(by)) if id.kind == TableKind::Map => Problem::Shadowed(id, by.clone()).to_string(),
        (None, _)
            if now.is_ordered && !now.values.is_empty() && !lines.is_some_and(|it| can_be_written(it)) =>
        {
            format!(
                "{id} could not be restored in its place: the map is too long, or has a line that no command carries"
            )
        }
        _ => return None,
    })
}

fn can_be_written(lines: &[Line]) -> bool {
    lines.iter().all(|it| check_text("key", &it.key).and(check_text("value", &it.value)).is_ok())
}

/// Steps that have reached the node, and whose table it has had only since.
pub fn new_entries(change: &Change, node: &NodeName, snapshot: &Snapshot) -> Vec<(StepNo, Vec<EntryIntent>)> {
    let reached = change.live_steps().filter(|it| it.step.entry.is_some() && it.reached.contains(node));
    let unheld = reached.map(|it| it.step.number).map(|step| {
        let mut intents = intents(change, Stage::Do(step), node, snapshot);
        let is_given_back = |it: &EntryHold| it.last_step > step && it.lifecycle == Lifecycle::Restored;
        intents.retain(|it| change.members[node].entries.0.get(&it.row).is_none_or(is_given_back));
        (step, intents)
    });
    unheld.filter(|(_, intents)| !intents.is_empty()).collect()
}

/// What has to be on record before anything is written to this worker.
pub fn news(change: &Change, member: &Member, snapshot: &Snapshot) -> Vec<Event> {
    let of_hold = |(id, hold): (&EntryId, &EntryHold)| {
        let (node, entry, now) =
            (member.node.name.clone(), id.clone(), found(id, snapshot)?.0.values.clone());
        if hold.before.worker != snapshot.worker {
            // A worker that we have not written to has what the file says, which may be our pin.
            let before = EntryCondition { worker: snapshot.worker, ..hold.before.clone() };
            let (baseline, before) = match hold.before.pinned {
                true => (hold.baseline.clone(), before),
                false => (now, EntryCondition { places: places(id, snapshot), ..before }),
            };
            return Some(Event::EntryRebased { node, entry, baseline, before });
        }
        let is_theirs = change.is_restoring(&node)
            && hold.is_confirmed()
            && member.doubt.is_none()
            && member.worker.is_some_and(|(confirmed_on, _)| confirmed_on == snapshot.worker)
            && !stands(id, hold, snapshot)?;
        is_theirs.then_some(Event::EntryLeft { node, entry, found: now })
    };
    member.entries.live().filter_map(of_hold).collect()
}

#[derive(Default)]
pub struct Moves {
    pub commands: Vec<Command>,
    /// Holds that were in place and no longer are.
    pub lapsed: Vec<EntryId>,
    /// Holds whose intent the snapshot shows fulfilled.
    pub settled: Vec<EntryId>,
}

pub fn plan(member: &Member, snapshot: &Snapshot, drives: impl Fn(&EntryHold) -> bool) -> Moves {
    let (mut moves, mut written) = (Moves::default(), BTreeSet::new());
    for (id, hold) in member.entries.live().filter(|(_, hold)| drives(hold)) {
        let is_leaving = hold.lifecycle == Lifecycle::Restoring;
        match stands(id, hold, snapshot).or((is_leaving && is_gone(id, snapshot)).then_some(true)) {
            // A late write could undo the letting go, and nobody would repair that.
            Some(true) if hold.is_confirmed() || (is_leaving && member.doubt.is_some()) => {}
            Some(true) => moves.settled.push(id.clone()),
            Some(false) => {
                let writes =
                    snapshot.tables.iter().flat_map(|tables| writes(id, hold, tables)).collect::<Vec<_>>();
                // A new version of a map is made from the lines as they were read, so it has a round to itself.
                let is_whole = matches!(writes.first(), Some(EntryWrite::Prepare(_)));
                // The rest of an earlier one, arriving late, would be added to the version in use.
                let has_to_wait = member.doubt.is_some() || written.contains(&(&id.table, false));
                if !(written.contains(&(&id.table, true)) || (is_whole && has_to_wait)) {
                    written.insert((&id.table, is_whole));
                    moves.commands.extend(writes.into_iter().map(Command::Entry));
                }
                moves.lapsed.extend(hold.is_confirmed().then(|| id.clone()));
            }
            None => {}
        }
    }
    moves
}

/// A lookup sees the entry as it was or as it is to be, after each of these.
fn writes(id: &EntryId, hold: &EntryHold, tables: &Tables) -> Vec<EntryWrite> {
    let (now, want) = (&tables.found[id].values, &hold.want);
    let add = |value: &String| EntryWrite::Add(id.clone(), value.clone(), None);
    let lines = tables.lines.get(&id.table);
    let is_last = |place: &Place| place.next.is_none();
    let needs_its_place = now.len() < want.len() && !hold.before.places.iter().skip(now.len()).all(is_last);
    match (lines, &want[..]) {
        (_, []) => vec![EntryWrite::Delete(id.clone())],
        (Some(lines), _) if needs_its_place && can_be_written(lines) => {
            let table = tables.listed.iter().find(|it| it.file == id.table);
            new_version(id, hold, lines, table.map_or(0, |it| it.last_version) + 1)
        }
        _ if now.is_empty() => want.iter().map(add).collect(),
        (Some(lines), _) if hold.lifecycle == Lifecycle::Restoring && now.len().max(want.len()) > 1 => {
            let own = lines.iter().filter(|it| it.key == id.key).enumerate().filter_map(|(at, line)| {
                let by_reference = EntryId { key: format!("#{}", line.reference), ..id.clone() };
                match want.get(at) {
                    Some(value) => {
                        (*value != line.value).then(|| EntryWrite::Set(by_reference, value.clone()))
                    }
                    None => Some(EntryWrite::Delete(by_reference)),
                }
            });
            own.chain(want.iter().skip(now.len()).map(add)).collect()
        }
        (_, [first, ..]) => vec![EntryWrite::Set(id.clone(), first.clone())],
    }
}

/// `add map` only appends, so a line returns to its place with a whole new version of the map, which HAProxy takes at once.
fn new_version(id: &EntryId, hold: &EntryHold, lines: &[Line], version: u32) -> Vec<EntryWrite> {
    let mut all = Vec::from_iter(lines.iter().filter(|it| it.key != id.key).map(|it| (&it.key, &it.value)));
    for (at, value) in hold.want.iter().enumerate() {
        let place = hold.before.places.get(at).map_or(all.len(), |Place { index, next }| {
            let followers = (0..all.len()).filter(|at| Some(all[*at].0) == next.as_ref());
            let by_index = if next.is_some() { all.len().min(*index) } else { all.len() };
            followers.min_by_key(|at| at.abs_diff(*index)).unwrap_or(by_index)
        });
        all.insert(place, (&id.key, value));
    }
    let add = |(key, value): (&String, &String)| {
        EntryWrite::Add(EntryId { key: key.clone(), ..id.clone() }, value.clone(), Some(version))
    };
    let (prepare, commit) =
        (EntryWrite::Prepare(id.table.clone()), EntryWrite::Commit(id.table.clone(), version));
    [prepare].into_iter().chain(all.into_iter().map(add)).chain([commit]).collect()
}

/// By file, each key that is or was pinned, with what it is to be pinned as.
pub type Pins = BTreeMap<(TableKind, String), BTreeMap<String, Option<Values>>>;

/// A line that HAProxy cannot read would stop its next start, so only what a worker has taken is pinned.
pub fn pins(change: &Change, member: &Member, snapshot: Option<&Snapshot>) -> Pins {
    let mut pins = Pins::new();
    for (id, hold) in member.entries.0.iter().filter(|(_, hold)| hold.before.pinned) {
        let is_held =
            hold.lifecycle == Lifecycle::Live && !(change.id.is_adhoc() && hold.want == hold.baseline);
        let is_taken = hold.is_confirmed() || snapshot.and_then(|it| stands(id, hold, it)) == Some(true);
        let pinned = if is_taken { Some(hold.want.clone()) } else { hold.earlier.clone().map(|it| it.1) };
        pins.entry((id.kind, id.table.clone()))
            .or_default()
            .insert(id.key.clone(), pinned.filter(|_| is_held));
    }
    pins
}

/// What is wrong with the entries that `is_judged` picks.
pub fn problems(
    change: &Change,
    scope: &Scope,
    member: &Member,
    snapshot: &Snapshot,
    is_judged: impl Fn(&EntryHold) -> bool,
) -> Vec<Problem> {
    let of_hold = |(id, hold): (&EntryId, &EntryHold)| {
        let Some((now, _)) = found(id, snapshot) else {
            let why = if is_gone(id, snapshot) {
                "the config no longer uses the file of"
            } else {
                "nothing was read of"
            };
            return (hold.is_live() || !is_gone(id, snapshot))
                .then(|| Problem::Unknown(format!("{why} {id}")));
        };
        let is_left = hold.lifecycle == Lifecycle::Left;
        let wanted = if is_left { &hold.baseline } else { &hold.want };
        let differs =
            Problem::EntryDiffers { entry: id.clone(), is: now.values.clone(), wanted: wanted.clone() };
        match &now.answered_by {
            _ if is_left => (now.values != *wanted).then_some(differs),
            _ if !stands(id, hold, snapshot)? => Some(differs),
            Some(by)
                if hold.lifecycle == Lifecycle::Live && id.kind == TableKind::Map && !wanted.is_empty() =>
            {
                Some(Problem::Shadowed(id.clone(), by.clone()))
            }
            _ => None,
        }
    };
    let new =
        new_entries(change, &member.node.name, snapshot).into_iter().filter(|(step, _)| scope.has(*step));
    let new = new.flat_map(|(step, all)| all.into_iter().filter(move |it| moves(it, Stage::Do(step))));
    let held = member.entries.0.iter().filter(|(_, hold)| is_judged(hold)).filter_map(of_hold);
    held.chain(new.map(|it| Problem::EntryDiffers { entry: it.row, is: it.from, wanted: it.to })).collect()
}
