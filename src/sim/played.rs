//! Counts the instructions that the runner plays, from its diagnostics.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{Arc, Mutex},
};

use tracing::{Event, Level, Subscriber, field::Field, subscriber::DefaultGuard};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    layer::{Context, SubscriberExt},
};

use crate::latest::lock;

#[derive(Clone, Default)]
pub struct Played(Arc<Mutex<BTreeMap<String, u64>>>);

impl Played {
    /// Counts what this thread plays, until the guard is dropped.
    pub fn count(&self) -> DefaultGuard {
        let instructions = Targets::new().with_target("hafleet::instruction", Level::DEBUG);
        tracing::subscriber::set_default(tracing_subscriber::registry().with(self.clone()).with(instructions))
    }

    pub fn take(&self) -> BTreeMap<String, u64> {
        std::mem::take(&mut lock(&self.0))
    }
}

impl<S: Subscriber> Layer<S> for Played {
    fn on_event(&self, event: &Event, _: Context<S>) {
        event.record(&mut |_: &Field, name: &dyn Debug| {
            *lock(&self.0).entry(format!("{name:?}")).or_default() += 1
        });
    }
}
