//! A whole change on a fleet too large to run for real, to show how time and memory grow.

use std::time::{Duration, Instant};

use super::{process, scenario::Scenario, state::Sim, trace::Pid};
use crate::model::Admin;

const PACE: &str = "--wave 25% --interval 0 --rate 1000000 --parallel-zones --yes";

/// Three zones of pinned nodes 80 ms away, each with three backends of four checked servers.
fn fleet(nodes: u16) -> Scenario {
    let check = serde_json::json!({"inter": "1s", "rise": 2, "fall": 3});
    let backend = |name: &str| {
        let server = |at| serde_json::json!({"row": format!("{name}/s{at}"), "origin": at, "weight": 100, "check": check});
        serde_json::json!({"name": name, "servers": ([1, 2, 3, 4].map(server))})
    };
    let node = |id: u16| {
        let (zone, traits) = (char::from(b'a' + (id % 3) as u8), ["Pins", "MasterSocket"]);
        serde_json::json!({"id": id, "zone": zone, "version": "V2_8", "round_trip": "80ms", "traits": traits})
    };
    let (nodes, backends) = (Vec::from_iter((0..nodes).map(node)), ["web", "api", "git"].map(backend));
    let scenario = serde_json::json!({"jitter": 1, "nodes": nodes, "backends": backends, "operators": [[]]});
    serde_json::from_value(scenario).expect("it is a scenario")
}

/// Takes one server out of every backend on every node, verifies that and brings it back. Returns
/// the real time that each command took, or which one left the fleet in the wrong state.
pub fn out_and_back(nodes: u16) -> Result<Vec<(&'static str, Duration)>, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.map_err(|error| error.to_string())?.block_on(async {
        let sim = Sim::new(&fleet(nodes));
        sim.lock().judged = false;
        tokio::time::sleep(Duration::from_secs(3)).await;
        let mut times = Vec::new();
        for (verb, rest, s1) in [
            ("maint", format!("s1 --change C {PACE}"), Admin::Maint),
            ("verify", "C --holding".into(), Admin::Maint),
            ("restore", format!("C {PACE}"), Admin::Ready),
        ] {
            let (began, pid) = (Instant::now(), Pid(times.len() as u32 + 1));
            let exit = process::run_line(&sim, 0, pid, &format!("{verb} {rest}"), Duration::ZERO).await;
            times.push((verb, began.elapsed()));
            let state = sim.lock();
            let as_asked = state.fleet.machines.values().filter(|machine| {
                let mut servers = machine.daemon.iter().flat_map(|daemon| &daemon.current.servers.all);
                let wanted = |name: &str| if name == "s1" { s1 } else { Admin::Ready };
                machine.pins().len() == if s1 == Admin::Maint { 3 } else { 0 }
                    && servers.all(|it| it.state().admin == wanted(it.line.row.server.as_ref()))
            });
            match (exit, as_asked.count()) {
                (Some(0), count) if count == usize::from(nodes) => {}
                (exit, count) => {
                    return Err(format!("{verb} ended with {exit:?}, and {count} nodes as asked"));
                }
            }
        }
        Ok(times)
    })
}

#[test]
fn a_hundred_nodes_go_out_and_back() {
    assert_eq!(out_and_back(100).unwrap().len(), 3);
}
