//! What passes between a run and the person at its terminal.

/// What an operator can ask of a running rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    TogglePause,
    NextWave,
    Retry,
    Quit,
    Interrupt,
    /// Nobody can press a key any more.
    TerminalLost,
}

/// A signature that the agent has not given yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Touch {
    pub number: usize,
    pub of: usize,
    pub missed: u32,
}

impl std::fmt::Display for Touch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "touch your key ({} of {})", self.number, self.of)?;
        match self.missed {
            0 => Ok(()),
            missed => write!(f, ": missed {missed}, asking again"),
        }
    }
}
