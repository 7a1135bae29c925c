//! `watch`, `--watch` and `--metrics`.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use tokio_util::task::AbortOnDropHandle;

use super::{
    args::Holding,
    exit::{Ending, Error, Exit},
    rollout,
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context},
    model::{ChangeId, Period, text},
    view,
};

pub async fn watch(shell: &Shell, id: Option<ChangeId>, forever: bool, holding: &Holding) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    shell.warn_of_local_changes(&cx.inventory()).await?;
    let _metrics = serve_metrics(&cx, holding.metrics).await?;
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
    cx.sink.board(|board| board.run.until = length.map(|length| cx.clock.now() + length.0));
    let time_up = async {
        tokio::time::sleep(length.map_or(std::time::Duration::MAX, |length| length.0)).await;
        cx.stop.cancel();
        std::future::pending().await
    };
    let open = tokio::select! {
        biased;
        open = engine::watch(cx, id, forever) => match open {
            // It has been watching, so this is no refusal.
            Err(trouble) if cx.stop.is_cancelled() => return Err(shell.signals.received().unwrap_or(Exit::Incomplete).because(trouble)),
            open => open?,
        },
        never = time_up => never,
        never = cx.follow_inventory() => match never {},
    };
    shell.console.close_screen().await;
    let (reloads, repairs) = cx.sink.board(|board| {
        board.nodes.values().fold((0, 0), |sum, view| (sum.0 + view.reloads, sum.1 + view.repairs))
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
            let change = cx.find(id).await?.change?;
            let verdicts = engine::verify(cx, &change).await;
            Ok::<_, Error>(show_verdict(shell, &change, verdicts))
        };
        match shell.signals.stop.run_until_cancelled(look).await {
            Some(Ok(Exit::Done)) => {}
            Some(Ok(incomplete)) => exit = incomplete,
            Some(Err(error)) => return Err(Exit::Incomplete.because(error.message)),
            None => exit = Exit::Interrupted,
        }
        rollout::advise(shell, cx, id, exit).await;
    }
    Ok(shell.signals.received().unwrap_or(exit))
}

pub fn show_verdict(
    shell: &Shell,
    change: &crate::change::Change,
    verdicts: BTreeMap<crate::model::NodeName, Option<String>>,
) -> Exit {
    let nodes = verdicts.len();
    let problems: BTreeMap<_, _> =
        verdicts.into_iter().filter_map(|(node, problem)| Some((node, problem?))).collect();
    let document = serde_json::json!({
        "event": "verdict", "fleet": change.fleet, "change": change.id, "phase": change.phase(),
        "ok": problems.is_empty(), "nodes": nodes, "problems": problems,
    });
    shell.console.answer(&document, || view::findings::verdict(change, nodes, &problems));
    Exit::done_if(problems.is_empty())
}

pub async fn serve_metrics(
    cx: &Arc<Context>,
    address: Option<SocketAddr>,
) -> Result<Option<AbortOnDropHandle<()>>, Error> {
    let Some(address) = address else { return Ok(None) };
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener
        .map_err(|error| Exit::Usage.because(format!("cannot serve metrics at {address}: {error}")))?;
    let sink = cx.sink.clone();
    let page = async move || {
        let body = sink.board(|board| view::metrics::render(board, sink.clock.now()));
        ([("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
    };
    let routes = axum::Router::new().route("/metrics", axum::routing::get(page));
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(async { drop(axum::serve(listener, routes).await) }))))
}
