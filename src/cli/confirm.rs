//! Asking the operator before something is changed.

use super::{
    args::Lock,
    exit::{Error, Exit},
    wiring::Shell,
};
use crate::{
    engine::Context,
    model::{ChangeId, text},
};

const MOST_TRIES: usize = 3;

impl Shell {
    /// Asks until one of `answers` is typed; the first is the usual one. With no terminal there is no guess.
    pub async fn choose<'a>(
        &self,
        question: &str,
        answers: &[&'a str],
        without_terminal: &str,
    ) -> Result<&'a str, Error> {
        for tries in 0..MOST_TRIES {
            let again = if tries > 0 { "That is not it; an empty line gives up.\n" } else { "" };
            let asked = self.world.answer(format!("{again}{}: ", text::clean(question)), answers);
            let typed = match self.signals.stop.run_until_cancelled(asked).await {
                Some(Some(typed)) => typed.trim().to_lowercase(),
                Some(None) => {
                    return Err(Exit::Refused.because(format!(
                        "there is no terminal to confirm on; give {without_terminal}. Nothing was changed"
                    )));
                }
                None => return Err(Exit::Interrupted.because("interrupted; nothing was changed")),
            };
            match answers.iter().find(|answer| **answer == typed) {
                Some(answer) => return Ok(answer),
                None if matches!(&typed[..], "" | "n" | "no" | "q") => break,
                None => {}
            }
        }
        Err(Exit::Refused.because("not confirmed; nothing was changed"))
    }

    /// Says what is about to be done, and asks for the number of nodes or machines that it is done to.
    pub async fn confirm(&self, action: &str, of: &str, number: usize) -> Result<(), Error> {
        if self.global.yes {
            return Ok(());
        }
        self.console.remark(&format!("\n{action}"));
        self.choose(
            &format!("Type the number of {of} ({number}) to go ahead"),
            &[&number.to_string()],
            "--yes",
        )
        .await
        .map(drop)
    }

    /// With `--take-over`, lets this process displace whoever has the change now, and nobody later.
    pub async fn take_over(
        &self,
        cx: &Context,
        id: &ChangeId,
        lock: &Lock,
        dry_run: bool,
    ) -> Result<(), Error> {
        let holder = if lock.take_over { cx.find(id).await?.listing.holder } else { None };
        let Some(holder) = holder else { return Ok(()) };
        self.console.remark(&format!("{id} is locked by {holder}, which will write nothing more."));
        if !self.global.yes && !dry_run {
            self.choose(
                &format!("Type its pid ({}) to take over", holder.pid),
                &[&holder.pid.to_string()],
                "--yes",
            )
            .await?;
        }
        cx.takes_over.set(Some(holder.since));
        Ok(())
    }
}
