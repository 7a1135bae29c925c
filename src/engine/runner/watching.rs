//! The watch at the end of a program. The gates go on, and may still turn the run back.

use std::{cell::Cell, pin::pin, sync::Arc};

use futures::{FutureExt, future::FusedFuture};

use super::{Played, Ran, play_unasked};
use crate::{
    engine::{Context, Refusal, gates, watch::watch},
    model::{ChangeId, Outcome, Period},
    program::Program,
};

pub(super) async fn after(
    cx: &Arc<Context>,
    id: &ChangeId,
    Ran { summary, options, inverse }: Ran,
    length: Option<Period>,
) -> Result<Played, Refusal> {
    if summary.outcome != Outcome::Done && !summary.turns_back {
        cx.sink.alarm(None, format!("the run is INCOMPLETE; holding what it reached. `resume {id}` goes on"));
    }
    let (turned_back, gate_fails) = (Cell::new(summary.turns_back), Cell::new(false));
    let gates = async {
        let options = options.filter(|_| summary.outcome == Outcome::Done)?;
        let change = cx.find(id).await.ok()?.change.ok()?;
        gates::keep_checking(cx, &change, &options, &gate_fails).await;
        turned_back.set(true);
        cx.sink.alarm(None, format!("turning back: undoing what this run did to {id}"));
        let back = Program::of(inverse?);
        let played = async { play_unasked(cx, cx.current(id).await?, back).await };
        played.await.err().map(|refusal| cx.sink.alarm(None, format!("NOT undone: {refusal}")))
    };
    let (mut watch, mut gates) = (pin!(watch(cx, Some(id), false, length)), pin!(gates.fuse()));
    let mut watched = loop {
        tokio::select! { biased; watched = &mut watch => break watched?, _ = &mut gates => {} }
    };
    // The watch ends as soon as nothing is held, which is before the way back has been judged.
    if turned_back.get() && !gates.is_terminated() {
        gates.await;
    }
    watched.gate_failed = turned_back.get() || gate_fails.get();
    Ok(Played { outcome: summary.outcome, watched: Some(watched) })
}
