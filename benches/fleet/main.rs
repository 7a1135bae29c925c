//! Measures the real binary against real fleets on loopback, and prints Markdown tables.
//! Name the parts to run as arguments; the long ones run only when named.

mod exposure;
mod floor;
mod footprint;
mod history;
mod incident;
mod main_job;
mod maps;
mod peers;
mod releases;
mod roll;
mod runbook;
mod speed;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/fleet/support/mod.rs"]
mod support;

fn main() {
    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let parts: [(&str, bool, fn()); 23] = [
        ("peers", true, peers::run),
        ("zone", true, speed::zone),
        ("round-trips", true, speed::round_trips),
        ("store", true, speed::store),
        ("no-traffic", true, speed::no_traffic),
        ("exposure", true, exposure::run),
        ("idle", true, footprint::idle),
        ("large-node", true, footprint::large_node),
        ("scale", true, footprint::scale),
        ("main-job", true, main_job::run),
        ("runbook", true, runbook::run),
        ("incident", true, incident::run),
        ("maps", true, maps::run),
        ("long-map", false, maps::long),
        ("log", false, history::log),
        ("long-roll", true, roll::long),
        ("history", false, history::run),
        ("growth", false, footprint::growth),
        ("roll", false, roll::run),
        ("releases", false, releases::run),
        ("false-alarms", false, releases::false_alarms),
        ("soak", false, soak),
        ("long-watch", false, footprint::long_watch),
    ];
    for (name, by_default, run) in parts {
        if named.iter().any(|it| it == name) || (named.is_empty() && by_default) {
            println!("\n## {name}\n");
            run();
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// Runs a line on the hafleet that `BESIDE` names, if it names one. It may not read this one's journals.
fn beside(rig: &support::Rig) -> Option<impl Fn(&str)> {
    let binary = std::env::var("BESIDE").ok()?;
    Some(move |line: &str| {
        let _ = std::fs::remove_dir_all(rig.state_folder().join("changes"));
        support::Running::start(rig.program(&binary).args(support::words(line))).finish().exits(0);
    })
}

fn soak() {
    let seed = setting("SOAK_SEED", 1);
    let soak = support::soak::run(seed, setting("SOAK_FAULTS", 1000) as usize);
    println!(
        "seed {seed}: {} faults in {} changes, no wrong state",
        soak.injected.values().sum::<usize>(),
        soak.cycles
    );
    println!("faults: {:?}\nexits: {:?}", soak.injected, soak.exits);
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = std::time::Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// The processor time that a command takes, with its children.
fn cpu_of(rig: &support::Rig, line: &str) -> f64 {
    let mut timed = rig.program("bash");
    timed
        .args(["-c", "TIMEFORMAT='%3U %3S'; time \"$@\" >/dev/null 2>&1", "bash", support::HAFLEET])
        .args(support::words(line));
    support::lab::run(&mut timed).unwrap().split_whitespace().map(|part| part.parse::<f64>().unwrap()).sum()
}
