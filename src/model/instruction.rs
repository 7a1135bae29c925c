//! What a program is made of. Every command that changes the fleet is a list of these.

use super::{Ask, Options, Part, Period, RollKind, StepNo, Target, Title, Words, keyword};

#[derive(Debug, Clone, strum::IntoStaticStr, strum::VariantNames)]
pub enum Instruction {
    /// Adds steps to the change, and takes them to their nodes in waves.
    Hold {
        asks: Vec<Ask>,
    },
    /// Puts back what was there before the change, or before a part of it, in waves.
    LetGo {
        part: Option<Part>,
        reason: String,
        options: Box<Options>,
        /// Otherwise the operator's gates run in a ramp and afterwards, but not before a wave.
        gates_waves: bool,
    },
    /// Takes the steps that are on record to the nodes that they have not reached.
    Finish {
        options: Vec<(StepNo, Options)>,
    },
    /// The gates of the move before it: the built-in one, and for a soak the operator's too.
    Gate,
    /// Reads every node and gives the verdict. Nothing follows one that is not `done`.
    Verify {
        ends_batch: Option<(usize, usize)>,
    },
    /// Runs a command for each target that has not had it.
    Run {
        batch: Batch,
    },
    Rest {
        length: Period,
    },
    /// Asks what `verify` does. Nothing follows an answer that is not `done`.
    Check {
        holding: bool,
        no_traffic: Words,
    },
    /// Runs the command of a runbook's step on this machine, unless it has succeeded already.
    Command {
        step: Title,
        command: String,
        timeout: Option<Period>,
    },
    /// Waits for an operator's yes.
    Confirm {
        step: Title,
        question: String,
    },
    /// Only holds. Unlike a roll's `Rest`, it has no gate.
    Wait {
        length: Period,
    },
    /// What follows is played even if something before has failed or was interrupted.
    Always,
    /// Goes on as a watcher, which gives way to other runs. It comes last.
    Watch {
        length: Option<Period>,
    },
}

impl Instruction {
    pub fn batch(&self) -> Option<&Batch> {
        if let Self::Run { batch } = self { Some(batch) } else { None }
    }

    /// Whether it has waves.
    pub fn is_move(&self) -> bool {
        matches!(self, Self::Hold { .. } | Self::LetGo { .. } | Self::Finish { .. })
    }
}

/// Machines or nodes that are out together, and the command that each gets.
#[derive(Debug, Clone)]
pub struct Batch {
    pub number: usize,
    pub of: usize,
    pub kind: RollKind,
    pub targets: Vec<Target>,
    pub command: String,
    pub timeout: Period,
}

keyword!(JobKind { Roll = "roll", Drill = "drill" });

/// A program that has a change to itself. The journal keeps it, and how far it has come.
#[derive(Debug, Clone)]
pub struct Job {
    pub kind: JobKind,
    pub instructions: Vec<Instruction>,
    /// It is the roll that takes another back.
    pub undoes: bool,
}

impl Job {
    /// Where the part begins that is played whatever happens, if it has one.
    pub fn way_back(&self) -> Option<usize> {
        self.instructions.iter().position(|it| matches!(it, Instruction::Always)).map(|at| at + 1)
    }

    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.instructions.iter().filter_map(Instruction::batch)
    }
}
