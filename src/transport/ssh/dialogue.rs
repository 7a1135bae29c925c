//! Logins by question and answer: keyboard-interactive and passwords. Earlier answers are tried
//! first; if the server turns them down (a one-time code, say), the operator is asked again.

use std::collections::HashMap;

use russh::{
    MethodKind, MethodSet,
    client::{AuthResult, Handle, KeyboardInteractiveAuthResponse as Step, Prompt},
};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout, timeout_at},
};

use super::{
    Pool,
    auth::{Setback, dropped},
    config::Target,
    login::Handler,
};

const TRIES: usize = 3;

/// Locked for a whole dialogue, so that one question is asked once for the fleet.
#[derive(Default)]
pub struct Answers(Mutex<Learnt>);

#[derive(Default)]
struct Learnt {
    typed: HashMap<String, String>,
    /// It goes first, so that a method that never works is not asked about for every host.
    last_accepted: Option<MethodKind>,
}

pub enum Outcome {
    In,
    /// The answer was right, and the server wants one of these as well.
    Partly(MethodSet),
    Refused,
    /// Nobody could be asked this.
    Unanswered(String),
}

pub async fn converse(
    pool: &Pool,
    target: &Target,
    handle: &mut Handle<Handler>,
    mut methods: Vec<MethodKind>,
    deadline: Instant,
) -> Result<Outcome, Setback> {
    methods.retain(|method| matches!(method, MethodKind::KeyboardInteractive | MethodKind::Password));
    if methods.is_empty() {
        return Ok(Outcome::Refused);
    }
    let mut learnt = timeout_at(deadline, pool.answers.0.lock()).await.map_err(dropped)?;
    methods.sort_by_key(|method| Some(*method) != learnt.last_accepted);
    for method in methods {
        for _ in 0..TRIES {
            let mut round = Round { pool, target, typed: &mut learnt.typed, prompts: Vec::new() };
            let outcome = round.play(handle, method).await?;
            let prompts = round.prompts;
            match outcome {
                // sshd offers keyboard-interactive even when it has nothing to ask.
                Outcome::Refused if prompts.is_empty() => break,
                Outcome::Refused => learnt.typed.retain(|prompt, _| !prompts.contains(prompt)),
                Outcome::Unanswered(_) => return Ok(outcome),
                Outcome::In | Outcome::Partly(_) => {
                    learnt.last_accepted = Some(method);
                    return Ok(outcome);
                }
            }
        }
    }
    Ok(Outcome::Refused)
}

/// One try of one method.
struct Round<'a> {
    pool: &'a Pool,
    target: &'a Target,
    typed: &'a mut HashMap<String, String>,
    prompts: Vec<String>,
}

impl Round<'_> {
    async fn play(&mut self, handle: &mut Handle<Handler>, method: MethodKind) -> Result<Outcome, Setback> {
        let (target, user) = (self.target, &self.target.user);
        let failure = |methods, partly| if partly { Outcome::Partly(methods) } else { Outcome::Refused };
        if method == MethodKind::Password {
            let prompt = "Password: ";
            let Some(password) = self.answer(prompt).await else {
                return Ok(Outcome::Unanswered(prompt.into()));
            };
            return Ok(match answered(target, handle.authenticate_password(user, password)).await? {
                AuthResult::Success => Outcome::In,
                AuthResult::Failure { remaining_methods, partial_success } => {
                    failure(remaining_methods, partial_success)
                }
            });
        }
        let mut step = answered(target, handle.authenticate_keyboard_interactive_start(user, None)).await?;
        loop {
            let prompts = match step {
                Step::Success => return Ok(Outcome::In),
                Step::Failure { remaining_methods, partial_success } => {
                    return Ok(failure(remaining_methods, partial_success));
                }
                Step::InfoRequest { prompts, .. } => prompts,
            };
            let mut answers = Vec::new();
            for Prompt { prompt, .. } in prompts {
                let Some(answer) = self.answer(&prompt).await else { return Ok(Outcome::Unanswered(prompt)) };
                answers.push(answer);
            }
            step = answered(target, handle.authenticate_keyboard_interactive_respond(answers)).await?;
        }
    }

    async fn answer(&mut self, prompt: &str) -> Option<String> {
        if !self.typed.contains_key(prompt) {
            let answer = self.pool.settings.operator.ask(format!("({}) {prompt}", self.target.alias)).await?;
            self.typed.insert(prompt.into(), answer);
        }
        self.prompts.push(prompt.into());
        self.typed.get(prompt).cloned()
    }
}

async fn answered<T>(
    target: &Target,
    exchange: impl Future<Output = Result<T, russh::Error>>,
) -> Result<T, Setback> {
    // A second factor may wait for a push message to be approved.
    timeout(target.connect_timeout * 4, exchange).await.map_err(dropped)?.map_err(dropped)
}
