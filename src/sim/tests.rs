//! Fixed seeds, the scenarios that once failed, and tests of the simulation itself.

use crate::{cli::Cli, model::Instruction};
use clap::{CommandFactory, FromArgMatches};
use std::{cmp::Reverse, collections::BTreeSet, fs, ops::Range, path::Path};
use strum::VariantNames;

use super::{
    generate::generate,
    judge::Invariant,
    play::play,
    scenario::{NodeTrait, Scenario},
    shrink::shrink,
};

/// The large fleets are left to `make sim`, which is optimised.
fn small(seeds: Range<u64>) -> impl Iterator<Item = (u64, Scenario)> {
    seeds.map(|seed| (seed, generate(seed))).filter(|(_, it)| it.nodes.len() <= 6 && it.backends.len() <= 8)
}

fn break_no_invariant(seeds: Range<u64>) {
    let mut tested = BTreeSet::new();
    for (seed, scenario) in small(seeds) {
        let outcome = play(&scenario);
        if let Some(violation) = outcome.violation {
            panic!("seed {seed}: {violation}\n`make sim SIM='replay {seed}'` tells it all");
        }
        tested.extend(outcome.tally.tested.into_keys());
    }
    for invariant in [Invariant::DoneIsDone, Invariant::BackAtBaseline, Invariant::PinnedNeverServes] {
        assert!(tested.contains(&invariant), "no seed came as far as {invariant:?}");
    }
}

#[test]
fn the_fixed_seeds_break_no_invariant() {
    break_no_invariant(0..30);
}

#[test]
fn one_seed_gives_the_same_journals_byte_for_byte() {
    let mut distinct = BTreeSet::new();
    for (seed, scenario) in small(100..108) {
        let here = play(&scenario);
        // Another thread has other hash keys, and another state of tokio's own randomness.
        let there = std::thread::spawn(move || play(&generate(seed))).join().unwrap();
        assert!(here.journals == there.journals && here.story() == there.story(), "seed {seed} differs");
        distinct.insert(here.journals);
    }
    assert!(distinct.len() >= 5, "the seeds wrote too few journals to compare");
}

#[test]
fn scenarios_that_once_failed_break_no_invariant() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/sim/scenarios");
    let files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    let failure = |file: &std::path::PathBuf| {
        let scenario: Scenario = serde_json::from_str(&fs::read_to_string(file).unwrap()).unwrap();
        let outcome = play(&scenario);
        Some(format!("{}{}: {}\n", outcome.story(), file.display(), outcome.violation?))
    };
    let failures: String = files.iter().filter_map(failure).collect();
    assert!(!files.is_empty() && failures.is_empty(), "{failures}");
}

#[test]
fn the_generator_makes_every_odd_shape_and_only_sound_scenarios() {
    let all: Vec<_> = (0..300).map(generate).collect();
    assert!(all.iter().all(Scenario::is_sound));
    let backends = || all.iter().flat_map(|it| &it.backends);
    let lines = || backends().flat_map(|backend| &backend.servers);
    let nodes = || all.iter().flat_map(|it| &it.nodes);
    assert!(backends().any(|backend| backend.disabled));
    assert!(lines().any(|line| line.track.is_some()));
    assert!(lines().any(|line| line.slot && line.origin.is_none()));
    assert!(lines().any(|line| line.fully_up));
    assert!(lines().any(|line| line.agent.is_some() && line.check.is_none()));
    assert!(nodes().any(|node| node.has(NodeTrait::AbstractSocket)));
    assert!(nodes().any(|node| node.has(NodeTrait::UnboundFrontend)));
    assert!(all.iter().any(|it| it.to_string().contains("MoveSlots")));
}

#[test]
fn shrinking_keeps_only_what_the_failure_needs() {
    let faults =
        |it: &Scenario| Vec::from_iter(it.operators.iter().flatten().flat_map(|act| act.faults.clone()));
    let fails = |it: &Scenario| faults(it).iter().any(|(_, fault)| fault.kind() == "Reboot");
    let large = (0..).map(generate).find(|it| fails(it) && faults(it).len() > 50).unwrap();
    let small = shrink(&large, fails);
    assert!(fails(&small));
    assert_eq!((faults(&small).len(), small.nodes.len(), small.backends.len()), (1, 1, 0));
    assert_eq!(serde_json::from_str::<Scenario>(&small.to_string()).unwrap(), small);
}

#[test]
fn every_command_that_writes_is_generated() {
    let writes_to_no_node = "status changes log report prune migrate doctor nodes init import plan approve get-server-state pool demo lab manuals";
    // It only rewords its arguments for `maint`, `drain` or `ready`.
    let mut covered =
        BTreeSet::from_iter(writes_to_no_node.split(' ').chain(["set-server-state"]).map(String::from));
    let mut cli = Cli::command();
    for act in (0..300).map(generate).flat_map(|it| it.operators.concat()) {
        let line = act.command.line();
        let words = ["hafleet"].into_iter().chain(line.split_whitespace());
        cli.try_get_matches_from_mut(words).and_then(|it| Cli::from_arg_matches(&it)).expect(&line);
        covered.extend(line.split(' ').next().map(String::from));
    }
    assert_eq!(covered, Cli::command().get_subcommands().map(|it| it.get_name().to_owned()).collect());
}

#[test]
fn every_instruction_is_played() {
    let mut unplayed = BTreeSet::from_iter(Instruction::VARIANTS.iter().copied());
    let mut scenarios = Vec::from_iter(small(0..200).map(|(_, it)| it));
    // A long runbook has the most kinds.
    scenarios
        .sort_by_key(|it| Reverse(it.operators.iter().flatten().map(|act| act.command.steps.len()).max()));
    for scenario in scenarios {
        let played = play(&scenario).tally.instructions;
        unplayed.retain(|name| !played.contains_key(*name));
        if unplayed.is_empty() {
            return;
        }
    }
    panic!("no generator makes a program with {unplayed:?}");
}
