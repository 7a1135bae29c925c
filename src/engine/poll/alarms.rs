//! Records each of a node's troubles once, and repeats it on the screen for as long as it lasts.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use crate::{engine::reconciler::NodeReconciler, events::NodeNews, model::Event};

const REMIND_EVERY: Duration = Duration::from_secs(30);

pub struct Alarms {
    raised: BTreeSet<String>,
    reminded: Instant,
}

impl Alarms {
    pub fn new() -> Self {
        Self { raised: BTreeSet::new(), reminded: Instant::now() }
    }

    pub fn is_silent(&self) -> bool {
        self.raised.is_empty()
    }

    /// `troubles` are all that the node has now.
    pub fn raise(&mut self, reconciler: &NodeReconciler, troubles: Vec<String>) {
        let (session, remind) = (&reconciler.session, self.reminded.elapsed() > REMIND_EVERY);
        for text in &troubles {
            if !self.raised.contains(text) {
                session
                    .ledger
                    .record(Event::Alarm { node: Some(reconciler.name().clone()), text: text.clone() });
            } else if remind {
                session.cx.sink.alarm(Some(reconciler.name()), text);
            }
        }
        if remind {
            self.reminded = Instant::now();
        }
        if !(troubles.is_empty() && self.raised.is_empty()) {
            session.cx.sink.node(reconciler.node(), NodeNews::Alarm(troubles.first().cloned()));
        }
        self.raised = troubles.into_iter().collect();
    }
}
