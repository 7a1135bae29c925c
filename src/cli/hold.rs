//! `watch`, `--watch` and `--metrics`.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::{
    advice::advise,
    args::{Holding, Lock, MetricsAddress},
    exit::{Ending, Error, Exit},
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context, Question, Watched},
    latest::lock,
    model::{ChangeId, text},
    view,
};

pub async fn watch(
    shell: &Shell,
    id: Option<ChangeId>,
    forever: bool,
    lock: &Lock,
    holding: &Holding,
) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    if let Some(id) = &id {
        shell.take_over(&cx, id, lock, false).await?;
    }
    shell.warn_of_local_changes(&cx.inventory()).await?;
    let _metrics = serve_metrics(shell, holding.metrics).await?;
    shell.open_screen(&cx, false).await;
    conclude(shell, &cx, engine::watch(&cx, id.as_ref(), forever, holding.length).await?, Exit::Done).await
}

/// Verifies what is still held after a watch. `so_far` is the exit if nothing is.
pub async fn conclude(
    shell: &Shell,
    cx: &Arc<Context>,
    Watched { open, trouble, gate_failed }: Watched,
    so_far: Exit,
) -> Ending {
    // It has been watching, so this is no refusal.
    if let Some(trouble) = trouble {
        return Err(shell.signals.received().unwrap_or(Exit::Incomplete).because(trouble));
    }
    shell.console.close_screen().await;
    let (reloads, repairs) = shell.console.board().map_or((0, 0), |board| {
        lock(board).nodes.values().fold((0, 0), |sum, view| (sum.0 + view.reloads, sum.1 + view.repairs))
    });
    if !open.is_empty() {
        cx.sink.progress(
            None,
            format!(
                "the watch has ended: {}, {}",
                text::count(reloads as usize, "reload"),
                text::count(repairs as usize, "repair")
            ),
        );
    }
    let mut exit = if open.is_empty() { so_far } else { Exit::Done };
    for id in open.iter().map(|change| &change.id) {
        let look = async {
            let question = Question { change: Some(cx.find(id).await?.change?), ..Question::default() };
            super::inspect::answer(shell, cx, &question).await
        };
        match shell.signals.stop.run_until_cancelled(look).await {
            Some(Ok(Exit::Done)) => {}
            Some(Ok(incomplete)) => exit = incomplete,
            Some(Err(error)) => return Err(Exit::Incomplete.because(error.message)),
            None => exit = Exit::Interrupted,
        }
        advise(shell, cx, id, exit, false).await;
    }
    Ok(shell.signals.received().unwrap_or(if exit == Exit::Done && gate_failed {
        Exit::Incomplete
    } else {
        exit
    }))
}

pub async fn serve_metrics(
    shell: &Shell,
    address: Option<MetricsAddress>,
) -> Result<Option<AbortOnDropHandle<()>>, Error> {
    let Some((address, board)) = address.zip(shell.console.board().cloned()) else { return Ok(None) };
    let candidates = address.candidates();
    let failed = |error| Exit::Usage.because(format!("cannot serve metrics at {}: {error}", candidates[0]));
    let listener = tokio::net::TcpListener::bind(&candidates[..]).await.map_err(failed)?;
    if candidates.len() > 1 {
        shell
            .console
            .remark(&format!("metrics are at http://{}/metrics", listener.local_addr().map_err(failed)?));
    }
    let clock = shell.world.clock();
    let page = async move || {
        let body = view::metrics::render(&lock(&board), clock.now());
        ([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
    };
    let routes = axum::Router::new().route("/metrics", axum::routing::get(page));
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(async { drop(axum::serve(listener, routes).await) }))))
}
