//! What closed changes cost the commands that do not ask for them.

use std::{fs, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::{
    cpu_of,
    footprint::cpu_seconds,
    median, seconds, setting,
    support::{servers::Etcd, *},
};

/// The journal of a closed roll, under another id.
fn copy(journal: &str, id: &str) -> String {
    let (first, rest) = journal.split_once('\n').unwrap();
    edited(first, "SEED", id) + rest
}

fn edited(line: &str, from: &str, to: &str) -> String {
    let record = line.split_once(r#""record":"#).unwrap().1.strip_suffix('}').unwrap().replace(from, to);
    format!("{{\"crc\":{},\"record\":{record}}}\n", crc32fast::hash(record.as_bytes()))
}

/// They are put in as a backup or an older hafleet would, with no index.
fn fill(rig: &Rig, etcd: Option<&Etcd>, count: u64) {
    rig.ok("roll a --change SEED --run true --local-store --yes");
    let (seed, now) = (fs::read_to_string(rig.journal("SEED")).unwrap(), jiff::Timestamp::now());
    let [today, then] =
        [now, now - jiff::SignedDuration::from_hours(48)].map(|it| it.strftime("%FT").to_string());
    let seed = String::from_iter(seed.lines().map(|line| edited(line, &today, &then)));
    for ids in Vec::from_iter((0..count).map(|number| format!("old-{number:05}"))).chunks(40) {
        let journals = ids.iter().map(|id| (id, copy(&seed, id)));
        let Some(etcd) = etcd else {
            journals.for_each(|(id, journal)| fs::write(rig.journal(id), journal).unwrap());
            continue;
        };
        let keys = journals.flat_map(|(id, journal)| {
            [
                (format!("index/lab/{id}/head"), journal.len().to_string()),
                (format!("log/lab/{id}/{:016}", 0), journal),
            ]
        });
        let put = |(key, value)| json!({"request_put": {"key": STANDARD.encode(format!("/hafleet/{key}")), "value": STANDARD.encode::<String>(value)}});
        etcd.call("kv/txn", &json!({"success": Vec::from_iter(keys.map(put))}).to_string());
    }
}

/// Until then, etcd walks past every deleted key in a range that it lists.
fn compact(etcd: &Etcd) {
    let reply = etcd.call("kv/range", &json!({"key": STANDARD.encode("/")}).to_string());
    let reply: serde_json::Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    etcd.call("kv/compaction", &json!({"revision": reply["header"]["revision"]}).to_string());
}

pub fn run() {
    let count = setting("CHANGES", 50_000);
    println!("| Store | What | No history | {count} closed | Ratio |\n|---|---|---|---|---|");
    for store in ["files", "etcd"] {
        let rigs = [(); 2].map(|()| Rig::with(3, PAIR));
        let etcds = rigs.each_ref().map(|rig| (store == "etcd").then(|| Etcd::start(rig, 1, &[])));
        fill(&rigs[1], etcds[1].as_ref(), count);
        let first = seconds(|| drop(rigs[1].command("status").output().unwrap()));
        println!("| {store} | The first command, which indexes them | | {first:.1} s | |");
        let show = |what: &str, [none, many]: [f64; 2]| {
            println!(
                "| {store} | {what} | {:.1} ms | {:.1} ms | {:.2} |",
                none * 1e3,
                many * 1e3,
                many / none
            )
        };
        // They take turns.
        let compare = |what: &str, once: &dyn Fn(&Rig, usize) -> f64| {
            let runs = Vec::from_iter((0..41).map(|round| rigs.each_ref().map(|rig| once(rig, round))));
            show(what, [0, 1].map(|at| median(runs.iter().map(|run| run[at]).collect())));
        };
        let status =
            |rig: &Rig, _| seconds(|| assert!(rig.command("status").output().unwrap().status.success()));
        compare("`status`, time", &status);
        if let Some(etcd) = &etcds[1] {
            compact(etcd);
            compare("`status`, time, after a compaction", &status);
        }
        compare("`maint`, processor time", &|rig, round| {
            let took = cpu_of(rig, &format!("maint a --change C{round} {AT_ONCE}"));
            rig.ok(&format!("release C{round} --yes"));
            rig.nodes.iter().for_each(|node| drop(node.ask("set server web/a state ready").unwrap()));
            took
        });
        let watchers = rigs.each_ref().map(|rig| {
            let watcher = rig.spawn(&format!("maint a --change HELD --watch {AT_ONCE}"));
            watcher.wait_for("watch by");
            watcher
        });
        let before = watchers.each_ref().map(|it| cpu_seconds(it.child.id()));
        std::thread::sleep(Duration::from_secs(15));
        show(
            "An idle watcher, processor time in 15 s",
            [0, 1].map(|at| cpu_seconds(watchers[at].child.id()) - before[at]),
        );
    }
}

/// The old changes have been written just now, as from a backup, and then two days ago.
pub fn log() {
    let count = setting("CHANGES", 50_000);
    println!("| Store | {count} closed changes | `log --since 1h` |\n|---|---|---|");
    for store in ["files", "etcd"] {
        let rig = Rig::with(3, PAIR);
        let etcd = (store == "etcd").then(|| Etcd::start(&rig, 1, &[]));
        fill(&rig, etcd.as_ref(), count);
        assert!(rig.command("status").output().unwrap().status.success());
        let time = |what: &str| {
            rig.ok(&format!("roll a --change {what} --run true --yes"));
            let log = || drop(rig.ok("log --since 1h").says(what).never_says("old-"));
            println!("| {store} | {what} | {:.2} s |", median((0..5).map(|_| seconds(log)).collect()));
        };
        match &etcd {
            Some(etcd) => {
                let hours = json!({"key": STANDARD.encode("/hafleet/hours/"), "range_end": STANDARD.encode("/hafleet/hours0")});
                etcd.call("kv/deleterange", &hours.to_string());
                compact(etcd);
            }
            None => {
                time("copied");
                sh(&rig.state_folder(), "find . -name 'old-*.jsonl' -exec touch -d '2 days ago' {} +");
            }
        }
        time("aged");
    }
}
