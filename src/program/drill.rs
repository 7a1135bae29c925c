//! `drill`: out, the gates for a time, and back whatever happens.

use super::{NotPossible, Program, back, checked};
use crate::{
    change::Change,
    model::{Ask, Instruction, JobKind, Options, Period, Words},
};

/// A gate that fails ends the drill, at once unless it is given `patience`.
pub fn new(
    change: &Change,
    mut ask: Ask,
    words: Words,
    length: Period,
    patience: Option<Period>,
) -> Result<Program, NotPossible> {
    ask.options.soak = Some(length);
    ask.options.back_after = patience.or(Some(Period::secs(0)));
    // A gate that cannot be evaluated must not keep the zone out for longer than was asked.
    ask.options.gate_timeout = ask.options.gate_timeout.min(length);
    Ok(Program { words, ..Program::job(change, JobKind::Drill, instructions(ask))? })
}

/// It returns at the pace at which it went out, and with no gate of the operator's.
pub fn instructions(ask: Ask) -> Vec<Instruction> {
    let back = Options { max_failures: Options::ANY_FAILURES, ..ask.options.pace_only() }.for_a_return();
    let out = checked(Instruction::Hold { asks: vec![ask] }).into_iter();
    out.chain([Instruction::Always]).chain(checked(back::let_go(None, "the drill is over", back))).collect()
}
