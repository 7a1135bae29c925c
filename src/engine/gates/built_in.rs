//! The built-in gate: the backends already moved must not serve more errors, or queue more,
//! than before the step. It catches servers that pass their checks and fail their requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::GateFailure;
use crate::model::{Admin, Gates, Load, Node, NodeName, Observation, ProxyName, Snapshot, text};

/// After a failure, a backend is cleared only by this many responses (or as many as failed it).
const EVIDENCE: u64 = 20;

struct Followed {
    node: Node,
    before: BTreeMap<ProxyName, Load>,
    /// The read up to which responses have been counted.
    mark: Arc<Snapshot>,
}

#[derive(Default)]
pub struct ErrorGate {
    followed: BTreeMap<NodeName, Followed>,
    /// Responses not judged yet, summed over the nodes.
    windows: BTreeMap<ProxyName, Load>,
    /// Backends that have failed: why, and how many responses it takes to judge them again.
    failing: BTreeMap<ProxyName, (String, u64)>,
}

impl ErrorGate {
    /// Counts the node's responses on these backends from `mark` on.
    pub fn follow(&mut self, node: &Node, before: BTreeMap<ProxyName, Load>, mark: Arc<Snapshot>) {
        let followed = self.followed.entry(node.name.clone()).or_insert(Followed {
            node: node.clone(),
            before: BTreeMap::new(),
            mark,
        });
        for (backend, load) in before {
            followed.before.entry(backend).or_insert(load);
        }
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.followed.values().map(|followed| followed.node.clone()).collect()
    }

    /// How much longer traffic has to be watched before it can be judged. With none, not at all.
    pub fn too_soon(&self, window: Duration, now: Timestamp) -> Duration {
        let in_use = |followed: &&Followed| {
            let mut rows =
                followed.mark.rows.iter().filter(|(id, _)| followed.before.contains_key(&id.backend));
            rows.any(|(_, row)| row.idle_for.is_some_and(|idle| idle < Duration::from_secs(10)))
        };
        let newest = self.followed.values().filter(in_use).map(|followed| followed.mark.at).max();
        newest.map_or(Duration::ZERO, |mark| window.saturating_sub(text::between(mark, now)))
    }

    pub fn judge(
        &mut self,
        limits: &Gates,
        observations: &BTreeMap<NodeName, Observation>,
    ) -> Result<(), GateFailure> {
        if !observations.is_empty()
            && observations.values().all(|observation| matches!(observation, Observation::Unknown(_)))
        {
            return Err(String::from("none of the nodes already moved can be read").into());
        }
        let mut usual = BTreeMap::<&ProxyName, Load>::new();
        let mut complaints = Vec::new();
        for (name, followed) in &mut self.followed {
            let Some(now) = observations.get(name).and_then(Observation::snapshot) else { continue };
            let mark = std::mem::replace(&mut followed.mark, now.clone());
            // A backend that has been emptied on purpose answers 503 on purpose.
            let in_service: BTreeSet<_> = now
                .rows
                .iter()
                .filter(|(_, row)| {
                    row.bits.effective() == Admin::Ready && row.weight > 0 && !row.bits.unresolved()
                })
                .map(|(id, _)| &id.backend)
                .collect();
            for (backend, before) in
                followed.before.iter().filter(|(backend, _)| in_service.contains(backend))
            {
                let Some(load) = now.backends.get(backend) else { continue };
                let counted = mark
                    .backends
                    .get(backend)
                    .copied()
                    .filter(|_| mark.worker == now.worker)
                    .unwrap_or_default();
                let window = self.windows.entry(backend.clone()).or_default();
                window.responses += load.responses.saturating_sub(counted.responses);
                window.errors += load.errors.saturating_sub(counted.errors);
                let usual = usual.entry(backend).or_default();
                (usual.responses, usual.errors) =
                    (usual.responses + before.responses, usual.errors + before.errors);
                if load.queue > before.queue + limits.max_queue_rise {
                    complaints.push(format!(
                        "the queue of {backend} on {name} has grown from {} to {}",
                        before.queue, load.queue
                    ));
                }
            }
        }
        let share = |load: Load| 100.0 * load.errors as f64 / load.responses.max(1) as f64;
        for (backend, usual) in usual {
            let window = self.windows.get(backend).copied().unwrap_or_default();
            let risen = share(window) > share(usual) + limits.max_error_rise;
            let needed = self.failing.get(backend).map(|(_, needed)| *needed);
            if risen && window.errors >= limits.min_errors {
                let why = format!(
                    "{backend} answers {:.0}% of requests with 5xx, against {:.0}% before the step",
                    share(window),
                    share(usual)
                );
                self.failing.insert(backend.clone(), (why, window.responses.min(EVIDENCE)));
            } else if !risen && window.responses >= needed.unwrap_or(0) {
                self.failing.remove(backend);
            } else {
                continue; // too little to judge by: go on counting
            }
            self.windows.remove(backend);
        }
        complaints.extend(self.failing.values().map(|(why, _)| why.clone()));
        if complaints.is_empty() {
            Ok(())
        } else {
            Err(GateFailure { why: text::some_of(complaints, 2), is_definite: true })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{node, row, snapshot};

    #[test]
    fn errors_and_queues_are_judged_against_before_and_silence_clears_nothing() {
        let (lb, backend) = (node("lb", "z", "r"), "w".parse::<ProxyName>().unwrap());
        let at = |responses, errors, queue| {
            Arc::new(Snapshot {
                backends: [(backend.clone(), Load { responses, errors, queue })].into(),
                ..snapshot([("w/a", row(1))])
            })
        };
        let mut gate = ErrorGate::default();
        gate.follow(&lb, at(1000, 100, 5).backends.clone(), at(1000, 100, 5));
        for (responses, errors, queue, passes) in [
            (1100, 112, 25, true),
            (1200, 150, 0, false),
            (1200, 150, 0, false),
            (1205, 150, 0, false),
            (1230, 151, 0, true),
            (1300, 151, 26, false),
        ] {
            let observations = [(lb.name.clone(), Observation::Up(at(responses, errors, queue)))].into();
            assert_eq!(
                gate.judge(&Gates::default(), &observations).is_ok(),
                passes,
                "at {responses} responses"
            );
        }
    }
}
