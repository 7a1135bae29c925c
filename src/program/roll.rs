//! `roll` and `roll-nodes`: batch by batch, out, the command, and back.

use super::{NotPossible, Program, checked};
use crate::{
    change::Change,
    model::{
        Ask, Batch, Event, Instruction, JobKind, NodeFilter, Options, Period, Roll, RollKind, RowFilter,
        StepKind, Target, WaveSizes,
    },
    plan::guards::Findings,
};

/// `findings` are the guards' on the choice of machines.
pub fn new(change: &Change, roll: Roll, findings: Findings) -> Result<Program, NotPossible> {
    let mut program = Program::job(change, JobKind::Roll, instructions(&roll))?;
    program.opening.insert(0, Event::Roll { roll: roll.into() });
    Ok(Program { findings, ..program })
}

pub fn instructions(roll: &Roll) -> Vec<Instruction> {
    let wave =
        if roll.kind == RollKind::Machines { roll.options.wave.clone() } else { WaveSizes::all_at_once() };
    let within = Options { wave, interval: Period::secs(0), parallel_zones: true, ..roll.options.clone() };
    let first_out = Options { soak: None, back_after: None, ramp: None, ..within.clone() };
    let back = Options { soak: within.soak.or(Some(Period::secs(0))), ..within }.for_a_return();
    let (mut all, of) = (Vec::new(), roll.batches.len());
    for (targets, number) in roll.batches.iter().zip(1..) {
        // Before every batch but the first, the gates have just passed.
        let out = if number == 1 { first_out.clone() } else { first_out.without_gates() };
        let (kind, command, timeout) = (roll.kind, roll.run.clone(), roll.run_timeout);
        all.extend(checked(Instruction::Hold { asks: vec![take_out(roll, targets, out)] }));
        all.extend([
            Instruction::Run {
                batch: Batch { number, of, kind, targets: targets.clone(), command, timeout },
            },
            // A gate may well fail because the batch is out, so the gates come after its return.
            Instruction::LetGo {
                part: None,
                reason: String::new(),
                options: back.clone().into(),
                gates_waves: false,
            },
            Instruction::Gate,
            Instruction::Verify { ends_batch: Some((number, of)) },
        ]);
        all.extend((number < of).then_some(Instruction::Rest { length: roll.options.interval }));
    }
    all
}

fn take_out(roll: &Roll, targets: &[Target], options: Options) -> Ask {
    let (kind, select) = match roll.kind {
        RollKind::Machines => (StepKind::Maint, roll.select.clone()),
        RollKind::Nodes | RollKind::Reboots => {
            let names = targets.iter().filter_map(|node| node.to_string().parse().ok()).collect();
            (StepKind::Shutdown, NodeFilter { names, ..NodeFilter::default() })
        }
    };
    let rows = RowFilter(targets.iter().filter_map(Target::pattern).collect());
    Ask { under_command: true, ..Ask::new(kind, select, rows, options, roll.reason.clone()) }
}
