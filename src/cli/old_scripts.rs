//! `get-server-state` and `set-server-state`: the old scripts' interface on the same engine.

use super::{
    args::{OldScript, Run, Select, SetServerState, StepArgs},
    exit::{Ending, Error},
    inspect,
    rollout::{self, Patterns},
    wiring::{Nodes, Shell},
};
use crate::{
    model::{Period, RowFilter, RowPattern, WaveSizes, range},
    view::status::{self, Status},
};

fn translate(
    shell: &mut Shell,
    old: OldScript,
    filter: Option<String>,
) -> Result<(Select, String, RowFilter), Error> {
    shell.global.inventory = Some(old.env);
    let word = filter.unwrap_or_default();
    let rows = RowFilter(vec![RowPattern::unanchored(&word)?]);
    Ok((Select { zones: Vec::from_iter(old.zone), ..Select::default() }, word, rows))
}

pub async fn get(mut shell: Shell, old: OldScript, filter: Option<String>) -> Ending {
    let (select, word, rows) = translate(&mut shell, old, filter)?;
    let cx = shell.wire(Nodes::Selected { dry_run: false }).await?;
    let inventory = cx.inventory();
    let nodes = inventory.select(&select.filter(&inventory)?);
    let (observations, exit) = inspect::survey(&shell, &cx, &nodes, &[(word, rows.clone())]).await?;
    shell.console.answer(&Status::new(&inventory.name, &observations, &rows, &[], false), || {
        status::counted(&nodes, &observations, &rows)
    });
    for (nodes, why) in range::by_text(
        observations.iter().filter_map(|(node, observation)| Some((node, observation.problem()?))),
    ) {
        shell.console.remark(&format!("UNKNOWN {nodes}: {why}"));
    }
    Ok(exit)
}

pub async fn set(mut shell: Shell, set: SetServerState) -> Ending {
    let (select, word, rows) = translate(&mut shell, set.old, set.filter)?;
    shell.global.yes |= set.force;
    let run = Run {
        wave: Some(WaveSizes::single_nodes()),
        interval: Some(Period::secs(set.seconds.into())),
        allow: set.allow,
        dry_run: set.dry_run,
        ..Run::default()
    };
    let args = StepArgs { joining: set.joining, select, run, ..StepArgs::default() };
    rollout::step(&shell, set.state.into(), Patterns::Resolved(word, rows), args, None, None).await
}
