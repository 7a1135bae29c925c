//! How long a held server takes requests after a reload, counted at the origin.

use std::{io::Write, net::TcpListener, time::Duration};

use crate::{median, support::*};

const REQUESTS_A_SECOND: u32 = 1000;
/// Longer than any protection here takes.
const WINDOW: Duration = Duration::from_millis(2500);

pub fn run() {
    let agent = TcpListener::bind("127.0.0.1:0").unwrap();
    let agent_check = format!("agent-check agent-inter 2s agent-port {}", agent.local_addr().unwrap().port());
    std::thread::spawn(move || {
        agent.incoming().flatten().for_each(|mut asked| drop(asked.write_all(b"maint\n")))
    });
    println!(
        "| Protection | Reloads | Median exposure | Worst | Median requests leaked |\n|---|---|---|---|---|"
    );
    for (name, reloads, master, pins, watch, options) in [
        ("none (until the window ends)", 3, false, false, false, ""),
        ("agent check every 2 s", 7, false, false, false, &agent_check[..]),
        ("watch, polling every 200 ms", 21, false, false, true, ""),
        ("watch, with the master socket", 21, true, false, true, ""),
        ("pins, hafleet not running", 21, false, true, false, ""),
    ] {
        // HAProxy spreads first checks over the interval, so the held server stands in the middle.
        let backends = format!(
            "backend web\n server spare {{c}} backup check\n server held {{b}} {options}\n server last {{d}} backup check\n"
        );
        let rig = Rig::new(Shape {
            nodes: 1,
            ssh: true,
            master,
            pins,
            backends: Some(backends),
            ..Shape::default()
        });
        if options.is_empty() {
            rig.ok(&format!("maint held --change C {AT_ONCE}"));
        }
        let _watcher = watch.then(|| rig.watcher("C", ""));
        let _traffic = rig.traffic(rig.entrances(), REQUESTS_A_SECOND);
        let mut random = fastrand::Rng::with_seed(1);
        let mut reload = || {
            std::thread::sleep(Duration::from_millis(random.u64(100..300)));
            rig.origins.take_log();
            rig.nodes[0].reload().unwrap();
            std::thread::sleep(if watch || pins { WINDOW / 5 } else { WINDOW });
            assert!(!watch || rig.bits("web/held") == [1]);
            let log = rig.origins.take_log();
            // From the last request that went elsewhere to the next one that did.
            let leaked: Vec<_> = log
                .iter()
                .enumerate()
                .filter(|(_, (origin, _))| *origin == Origin::B)
                .map(|(at, _)| at)
                .collect();
            let span = leaked
                .first()
                .zip(leaked.last())
                .map(|(first, last)| log[(last + 1).min(log.len() - 1)].1 - log[first.saturating_sub(1)].1);
            (span.unwrap_or_default().as_secs_f64() * 1000.0, leaked.len() as f64)
        };
        let (millis, requests): (Vec<_>, Vec<_>) = (0..reloads).map(|_| reload()).unzip();
        let worst = millis.iter().copied().fold(0.0, f64::max);
        println!(
            "| {name} | {reloads} | {:.0} ms | {worst:.0} ms | {:.0} |",
            median(millis),
            median(requests)
        );
    }
}
