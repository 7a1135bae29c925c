//! Counts of answered requests, and of the errors among them.

use serde::Serialize;

/// Requests that have been answered, and the errors among them. In TCP a request is a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Answers {
    pub responses: u64,
    pub errors: u64,
}

impl Answers {
    pub fn since(self, earlier: Self) -> Self {
        let responses = self.responses.saturating_sub(earlier.responses);
        Self { responses, errors: self.errors.saturating_sub(earlier.errors).min(responses) }
    }

    /// In percent.
    pub fn error_share(self) -> f64 {
        100.0 * self.errors as f64 / self.responses.max(1) as f64
    }
}

impl std::ops::Add for Answers {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            responses: self.responses.saturating_add(other.responses),
            errors: self.errors.saturating_add(other.errors),
        }
    }
}

impl std::iter::Sum for Answers {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}

/// A backend's answers since the worker started, and its queue now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Load {
    pub responses: u64,
    pub errors: u64,
    pub queue: u64,
    /// In the record of a step: the part that came in the moments before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lately: Option<Answers>,
}

impl Load {
    pub fn answers(self) -> Answers {
        Answers { responses: self.responses, errors: self.errors }
    }
}
