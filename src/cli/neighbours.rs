//! Starts and ends a command's outreach, and shows its warnings.

use std::sync::{Arc, Mutex};

use super::{console::Console, wiring::Shell};
use crate::{
    inventory::Inventory,
    journal::{Catalog, Store},
    latest::lock,
    model::{Event, Notice, Record},
    outreach::{self, Environment, Outreach},
};

/// What a command has to see to before it ends.
#[derive(Default)]
pub struct Neighbours {
    started: Mutex<Vec<Arc<Outreach>>>,
    /// Warnings that came while the screen was up, which takes its log with it.
    unprinted: Mutex<Vec<String>>,
}

pub fn environment() -> Environment {
    Environment {
        webhook: std::env::var(outreach::WEBHOOK_VARIABLE).ok(),
        alertmanager_token: std::env::var("HAFLEET_ALERTMANAGER_TOKEN")
            .ok()
            .filter(|token| !token.is_empty()),
        search_path: std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect(),
    }
}

pub fn start(shell: &Shell, inventory: &Inventory, store: Arc<dyn Store>) -> Arc<Outreach> {
    let (console, clock) = (Arc::downgrade(&shell.console), shell.world.clock());
    // On stderr, since a JSON stream ends with the run's own last event.
    let warn = move |text: String| {
        let Some(console) = console.upgrade() else { return };
        let Some(board) = console.board().filter(|_| console.has_screen()) else {
            return console.remark(&format!("warning: {text}"));
        };
        let event = Event::Alarm { node: None, text: text.clone() };
        lock(board).apply(&Notice { change: None, record: Record { at: clock.now(), event } });
        lock(&console.neighbours.unprinted).push(text);
    };
    let (operator, clock) = (shell.world.operator(), shell.world.clock());
    let outreach = Arc::new(Outreach::start(
        inventory,
        &environment(),
        operator,
        Catalog::new(store),
        clock,
        Arc::new(warn),
    ));
    lock(&shell.console.neighbours.started).push(outreach.clone());
    outreach
}

pub async fn finish(console: &Console) {
    let started = std::mem::take(&mut *lock(&console.neighbours.started));
    for outreach in started {
        outreach.finish().await.iter().for_each(|note| console.remark(&format!("note: {note}")));
    }
    lock(&console.neighbours.unprinted)
        .drain(..)
        .for_each(|text| console.remark(&format!("warning: {text}")));
}
