//! `evacuate`: one step with no gate, in a change that has nothing else.

use super::{NotPossible, Program};
use crate::{
    change::Change,
    model::{Ask, Instruction, Words},
};

pub fn new(change: &Change, ask: Ask, words: Words) -> Result<Program, NotPossible> {
    let has_other_work = change.runbook().is_some()
        || change.job.is_some()
        || change.live_steps().any(|it| !it.step.options.at_once);
    if change.id.is_adhoc() || (change.is_open() && has_other_work) {
        return Err(NotPossible::InUse(change.id.clone()));
    }
    let instructions = vec![Instruction::Hold { asks: vec![ask] }, Instruction::Verify { ends_batch: None }];
    Ok(Program { instructions, words, ..Program::default() })
}
