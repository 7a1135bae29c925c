//! Exit codes, and the one error type that carries a message to go with them.

use crate::{
    engine::Refusal,
    inventory::{LoadError, SelectError},
    journal::StoreError,
    model::{Invalid, Outcome},
    program::NotPossible,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
pub enum Exit {
    Done = 0,
    Internal = 1,
    Usage = 2,
    Refused = 3,
    Incomplete = 4,
    Held = 5,
    Interrupted = 130,
    Terminated = 143,
}

impl Exit {
    /// For commands that only look, and promise nothing about holds.
    pub fn done_if(complete: bool) -> Self {
        if complete { Self::Done } else { Self::Incomplete }
    }

    /// How another hafleet has ended.
    pub fn of(code: Option<i32>) -> Self {
        code.and_then(|code| Self::from_repr(code.try_into().ok()?)).unwrap_or(Self::Internal)
    }

    pub fn because(self, message: impl ToString) -> Error {
        Error { exit: self, message: message.to_string() }
    }
}

impl From<Outcome> for Exit {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Done => Self::Done,
            Outcome::Incomplete => Self::Incomplete,
            Outcome::Interrupted => Self::Interrupted,
        }
    }
}

#[derive(Debug)]
pub struct Error {
    pub exit: Exit,
    pub message: String,
}

pub type Ending = Result<Exit, Error>;

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let exit = match &refusal {
            Refusal::Select(SelectError::Invalid(_)) => Exit::Usage,
            Refusal::Claimed(_)
            | Refusal::OtherName { .. }
            | Refusal::Busy { .. }
            | Refusal::ChangedMeanwhile(_)
            | Refusal::Store(StoreError::Busy(_) | StoreError::Replaced) => Exit::Held,
            Refusal::Unrecorded(_) => Exit::Incomplete,
            Refusal::Interrupted => Exit::Interrupted,
            _ => Exit::Refused,
        };
        exit.because(refusal)
    }
}

impl From<SelectError> for Error {
    fn from(error: SelectError) -> Self {
        Refusal::from(error).into()
    }
}

impl From<NotPossible> for Error {
    fn from(error: NotPossible) -> Self {
        Refusal::from(error).into()
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Refusal::from(error).into()
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Exit::Usage.because(error)
    }
}

impl From<Invalid> for Error {
    fn from(error: Invalid) -> Self {
        Exit::Usage.because(error)
    }
}
