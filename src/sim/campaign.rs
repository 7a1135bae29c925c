//! The command behind `make sim`: many seeds on every core, or one seed told in full.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::PathBuf,
    process::ExitCode,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use clap::{Args, Parser};

use super::{
    generate::generate,
    judge::Violation,
    play::{Tally, play},
    scenario::Scenario,
    shrink::shrink,
};
use crate::latest::lock;

/// Runs hafleet against simulated fleets.
#[derive(Parser)]
enum Task {
    /// Plays seeds in order, and shrinks the first that fails
    Run(Campaign),
    /// Prints all that happens in a seed, or in a scenario file
    Replay {
        seed_or_file: String,
        /// Print the journals too
        #[arg(long)]
        journals: bool,
    },
    /// Prints the smallest scenario that fails as this one does
    Shrink { seed_or_file: String },
    /// Times a whole change on this many nodes, with no faults
    Scale { nodes: u16 },
}

#[derive(Args)]
struct Campaign {
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Play at least this many seeds
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// Go on until this many faults have been injected
    #[arg(long, default_value_t = 0)]
    faults: u64,
    /// Stop after this many seeds have failed
    #[arg(long, default_value_t = 1)]
    failures: usize,
    /// Write each failure's shrunk scenario and its story into this folder
    #[arg(long)]
    keep: Option<PathBuf>,
    /// Only name the seeds that fail
    #[arg(long)]
    no_shrink: bool,
    /// Play each seed twice, and fail if the journals differ
    #[arg(long)]
    twice: bool,
}

pub fn main() -> ExitCode {
    let passed = match Task::parse() {
        Task::Run(campaign) => campaign.run(),
        Task::Replay { seed_or_file, journals } => load(&seed_or_file).map(|scenario| {
            let outcome = play(&scenario);
            print!(
                "{}{}",
                outcome.story(),
                String::from_utf8_lossy(if journals { &outcome.journals } else { &[] })
            );
            outcome.violation.inspect(|violation| println!("{violation}")).is_none()
        }),
        Task::Shrink { seed_or_file } => load(&seed_or_file).and_then(|scenario| {
            let violation = play(&scenario).violation.ok_or("it does not fail")?;
            println!("{}", smallest(&scenario, &violation));
            Ok(true)
        }),
        Task::Scale { nodes } => scale(nodes),
    };
    passed.inspect_err(|error| eprintln!("sim: {error}")).map_or(2, |passed| u8::from(!passed)).into()
}

type Failure = Box<dyn std::error::Error>;

fn scale(nodes: u16) -> Result<bool, Failure> {
    let times = super::scale::out_and_back(nodes)?;
    let times = times.iter().map(|(verb, took)| format!("{verb} {:.1} s", took.as_secs_f64()));
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak: u64 = peak.ok_or("the peak memory is unknown")?.parse()?;
    println!("{nodes} nodes: {}; at most {} MB", crate::model::text::join(times, ", "), peak / 1024);
    Ok(true)
}

fn load(seed_or_file: &str) -> Result<Scenario, Failure> {
    let Ok(seed) = seed_or_file.parse() else {
        let text =
            std::fs::read_to_string(seed_or_file).map_err(|error| format!("{seed_or_file}: {error}"))?;
        let scenario = Some(serde_json::from_str(&text)?).filter(Scenario::is_sound);
        return Ok(scenario.ok_or("the scenario has no listed node, or a server or a step is incomplete")?);
    };
    Ok(generate(seed))
}

fn smallest(scenario: &Scenario, like: &Violation) -> Scenario {
    shrink(scenario, |tried| play(tried).violation.is_some_and(|it| it.invariant == like.invariant))
}

#[derive(Default)]
struct Score {
    seeds: u64,
    tally: Tally,
    failed: BTreeMap<u64, Violation>,
    unrepeatable: Vec<u64>,
}

impl Score {
    fn faults(&self) -> u64 {
        self.tally.faults.values().sum()
    }

    fn add(&mut self, tally: Tally) {
        fn merge<K: Ord>(sums: &mut BTreeMap<K, u64>, more: BTreeMap<K, u64>) {
            more.into_iter().for_each(|(key, count)| *sums.entry(key).or_default() += count);
        }
        self.seeds += 1;
        merge(&mut self.tally.faults, tally.faults);
        merge(&mut self.tally.exits, tally.exits);
        merge(&mut self.tally.tested, tally.tested);
        merge(&mut self.tally.instructions, tally.instructions);
        self.tally.faults_in_runs += tally.faults_in_runs;
        self.tally.simulated += tally.simulated;
    }

    fn print_counts(&self) {
        fn list(title: impl Display, counts: impl Iterator<Item = (impl Display, u64)>) {
            println!(
                "{title}: {}",
                counts.map(|(name, count)| format!("{name} {count}")).collect::<Vec<_>>().join(", ")
            );
        }
        list("faults", self.tally.faults.iter().map(|(kind, count)| (kind, *count)));
        for exits in Vec::from_iter(&self.tally.exits).chunk_by(|a, b| a.0.0 == b.0.0) {
            let name = |exit: Option<u8>| exit.map_or("crashed:".into(), |code| format!("exit {code}:"));
            list(
                format_args!("{:?}", exits[0].0.0),
                exits.iter().map(|((_, exit), count)| (name(*exit), **count)),
            );
        }
        list("played", self.tally.instructions.iter().map(|(name, count)| (name, *count)));
        list("judged", self.tally.tested.iter().map(|(invariant, count)| (format!("{invariant:?}"), *count)));
    }
}

impl Campaign {
    fn run(&self) -> Result<bool, Failure> {
        let (began, next, score) = (Instant::now(), AtomicU64::new(self.first), Mutex::new(Score::default()));
        std::thread::scope(|threads| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
                threads.spawn(|| while self.play_next(&next, &score) {});
            }
        });
        let (score, took) = (lock(&score), began.elapsed());
        score.print_counts();
        println!(
            "{} seeds from {}, {} faults ({} while hafleet ran), {} runs, {} simulated hours, in {} s: {} failed",
            score.seeds,
            self.first,
            score.faults(),
            score.tally.faults_in_runs,
            score.tally.exits.values().sum::<u64>(),
            score.tally.simulated.as_secs() / 3600,
            took.as_secs(),
            score.failed.len() + score.unrepeatable.len(),
        );
        score.unrepeatable.iter().for_each(|seed| println!("seed {seed} gave two different journals"));
        score.failed.iter().for_each(|(seed, violation)| println!("seed {seed}: {violation}"));
        if let Some(folder) = &self.keep {
            std::fs::create_dir_all(folder)?;
            for (seed, violation) in &score.failed {
                let small = smallest(&generate(*seed), violation);
                let outcome = play(&small);
                let ending = outcome.violation.as_ref().map(Violation::to_string).unwrap_or_default();
                std::fs::write(folder.join(format!("{seed}.json")), format!("{small}\n"))?;
                std::fs::write(folder.join(format!("{seed}.txt")), format!("{}{ending}\n", outcome.story()))?;
            }
        } else if let Some((seed, violation)) = score.failed.first_key_value().filter(|_| !self.no_shrink) {
            println!("seed {seed}, shrunk:\n{}", smallest(&generate(*seed), violation));
        }
        Ok(score.failed.is_empty() && score.unrepeatable.is_empty())
    }

    /// Returns whether there was a seed left to play.
    fn play_next(&self, next: &AtomicU64, score: &Mutex<Score>) -> bool {
        let seed = {
            let score = lock(score);
            let enough =
                next.load(Ordering::Relaxed) - self.first >= self.seeds && score.faults() >= self.faults;
            if enough || score.failed.len() + score.unrepeatable.len() >= self.failures {
                return false;
            }
            next.fetch_add(1, Ordering::Relaxed)
        };
        let scenario = generate(seed);
        let outcome = play(&scenario);
        let differs = self.twice && play(&scenario).journals != outcome.journals;
        outcome
            .violation
            .iter()
            .for_each(|violation| eprintln!("seed {seed} breaks {:?}", violation.invariant));
        let mut score = lock(score);
        score.add(outcome.tally);
        score.unrepeatable.extend(differs.then_some(seed));
        score.failed.extend(outcome.violation.map(|violation| (seed, violation)));
        if score.seeds.is_multiple_of(1000) {
            eprintln!("{} seeds, {} faults, {} failed", score.seeds, score.faults(), score.failed.len());
        }
        true
    }
}
