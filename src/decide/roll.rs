//! What a roll has to do next.

use crate::{
    change::{Change, RollProgress},
    model::{
        AddressFilter, NodeFilter, Options, Period, Purpose, RollKind, RowFilter, RowPattern, StepKind,
        Target, WaveSizes,
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    TakeOut,
    /// The batch is on its way out or back.
    Finish,
    Run,
    BringBack,
    Nothing,
}

pub fn next(change: &Change) -> Next {
    match &change.roll {
        None => Next::Nothing,
        Some(_)
            if change.restore_options().is_some() || change.live_steps().any(|it| !it.pending.is_empty()) =>
        {
            Next::Finish
        }
        // Only the record that closes it is missing.
        Some(progress) if progress.batch().is_empty() => Next::BringBack,
        Some(_) if change.live_steps().next().is_none() => Next::TakeOut,
        Some(progress) if progress.to_run().next().is_some() => Next::Run,
        Some(_) => Next::BringBack,
    }
}

/// The step that takes the batch out: its kind, its nodes and its rows.
pub fn step_out(progress: &RollProgress) -> (StepKind, NodeFilter, RowFilter) {
    let (mut names, mut rows) = (Vec::new(), Vec::new());
    for target in progress.batch() {
        match target {
            Target::Name { server, .. } => rows.extend(server.as_ref().parse().ok()),
            Target::Address { address, .. } => rows.push(RowPattern::At(AddressFilter::from(*address))),
            Target::Node { node } => names.extend(node.as_ref().parse().ok()),
        }
    }
    match progress.roll.kind {
        RollKind::Machines => (StepKind::Maint, progress.roll.select.clone(), RowFilter(rows)),
        RollKind::Nodes | RollKind::Reboots => {
            (StepKind::Shutdown, NodeFilter { names, ..NodeFilter::default() }, RowFilter::default())
        }
    }
}

fn within_a_batch(progress: &RollProgress, options: &Options) -> Options {
    let wave = if progress.roll.kind == RollKind::Machines {
        options.wave.clone()
    } else {
        WaveSizes::all_at_once()
    };
    Options {
        wave,
        interval: Period::secs(0),
        parallel_zones: true,
        purpose: Some(Purpose::Roll),
        ..options.clone()
    }
}

/// Before every batch but the first, the gates have just passed.
pub fn options_out(progress: &RollProgress, options: &Options) -> Options {
    let options = within_a_batch(progress, options);
    if progress.done == 0 {
        Options { soak: None, back_after: None, ramp: None, ..options }
    } else {
        options.pace_only()
    }
}

/// A gate may well fail because the batch is out, so the gates come after its return.
pub fn options_back(progress: &RollProgress, options: &Options) -> Options {
    let soak = options.soak.or(Some(Period::secs(0)));
    Options {
        ungated_waves: true,
        soak,
        wait: None,
        cut_sessions: false,
        pause_config: false,
        ..within_a_batch(progress, options)
    }
}
