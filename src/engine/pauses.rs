//! Whether config management is still paused where a change needs that. Nothing here writes.

use super::{Context, Failure};
use crate::{
    change::{Change, Member},
    decide::verdict::Problem,
    model::{Hook, Node, StepNo},
    node::NodeError,
    transport::{Output, TransportError},
};

/// A pause that a node should have, and that the inventory has a hook to ask about.
pub struct NeededPause {
    pub step: StepNo,
    node: Node,
    script: String,
    variables: Vec<(String, String)>,
}

impl NeededPause {
    pub fn of(cx: &Context, change: &Change, member: &Member) -> Option<Self> {
        let hooks = &cx.inventory().hooks;
        let script = hooks.script(Hook::ConfigIsPaused).filter(|_| hooks.has(Hook::PauseConfig))?.into();
        let (step, node) = (change.needs_pause(member)?, member.node.clone());
        Some(Self { step, script, variables: change.hook_variables(&node), node })
    }

    /// What is wrong with it, if the node answers.
    pub async fn problem(&self, cx: &Context) -> Result<Option<Problem>, NodeError> {
        let (remote, limit) = (cx.fleet.remote(&self.node), cx.inventory().hooks.timeout.0);
        let failure = match remote.ask_hook(Hook::ConfigIsPaused, &self.script, &self.variables, limit).await
        {
            Ok(output) => match is_paused(&output) {
                Ok(is_paused) => return Ok((!is_paused).then_some(Problem::PauseLifted)),
                Err(failure) => failure,
            },
            Err(cause @ NodeError::Transport(TransportError::TimedOut { .. })) => {
                Failure::HookUnfinished { hook: Hook::ConfigIsPaused, cause }
            }
            Err(error) => return Err(error),
        };
        Ok(Some(Problem::Unknown(failure.to_string())))
    }
}

/// The answer of `config_is_paused`. sudo fails with 1, which is also the hook's no.
pub fn is_paused(output: &Output) -> Result<bool, Failure> {
    match output.status() {
        Some(status @ (0 | 1)) if !output.shows_a_program_did_not_start() => Ok(status == 0),
        _ => Err(Failure::of_hook(Hook::ConfigIsPaused, output)),
    }
}
