//! `watch`, `--watch` and `--metrics`.

use std::{net::SocketAddr, sync::Arc};

use tokio_util::task::AbortOnDropHandle;

use super::{
    advice::advise,
    args::{Holding, Lock},
    exit::{Ending, Error, Exit},
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context, Question, Watched},
    events::RunNews,
    latest::lock,
    model::{ChangeId, Period, text},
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
    keep(shell, &cx, id.as_ref(), forever, holding.length, Exit::Done).await
}

/// Watches, then verifies what is still held. `so_far` is the exit if nothing is.
pub async fn keep(
    shell: &Shell,
    cx: &Arc<Context>,
    id: Option<&ChangeId>,
    forever: bool,
    length: Option<Period>,
    so_far: Exit,
) -> Ending {
    cx.sink.run(RunNews::Until(length.map(|length| cx.clock.now() + length.0)));
    let time_up = async {
        tokio::time::sleep(length.map_or(std::time::Duration::MAX, |length| length.0)).await;
        cx.stop.cancel();
        std::future::pending().await
    };
    let Watched { open, trouble } = tokio::select! {
        biased;
        watched = engine::watch(cx, id, forever) => watched?,
        never = time_up => never,
        never = cx.follow_inventory() => match never {},
    };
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
    Ok(shell.signals.received().unwrap_or(exit))
}

pub async fn serve_metrics(
    shell: &Shell,
    address: Option<SocketAddr>,
) -> Result<Option<AbortOnDropHandle<()>>, Error> {
    let Some((address, board)) = address.zip(shell.console.board().cloned()) else { return Ok(None) };
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener
        .map_err(|error| Exit::Usage.because(format!("cannot serve metrics at {address}: {error}")))?;
    let clock = shell.world.clock();
    let page = async move || {
        let body = view::metrics::render(&lock(&board), clock.now());
        ([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
    };
    let routes = axum::Router::new().route("/metrics", axum::routing::get(page));
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(async { drop(axum::serve(listener, routes).await) }))))
}
