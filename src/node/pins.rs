//! Keeps a change's pins in a node's state file.
//!
//! The file is edited here and swapped in on the node only if it has not changed meanwhile, so
//! two changes cannot lose each other's lines. Every command run with sudo has fixed arguments,
//! which lets sudoers name them exactly.

use std::collections::BTreeSet;

use super::{Failure, WorkerConnection};
use crate::{
    haproxy::state_file::{self, Pin},
    model::{ChangeId, RowId},
    transport::quote,
};

const SWAPPED: &str = "swapped";

/// The file as last seen.
#[derive(Clone)]
pub struct StateFile {
    checksum: String,
    pub text: String,
}

impl WorkerConnection {
    fn pin_failure(&self, cause: impl ToString) -> Failure {
        Failure::Pins { file: self.node.state_file.clone().unwrap_or_default(), cause: cause.to_string() }
    }

    /// Runs `steps`, which end by printing a word, and then prints the file.
    async fn on_state_file(&self, steps: &str, input: &str) -> Result<(String, StateFile), Failure> {
        let file = self.node.state_file.as_deref().unwrap_or_default();
        let script = format!(
            "set -e; export LC_ALL=C; f={}; t=$f.hafleet; s='{}'; \
             load() {{ now=$($s cat \"$f\" && echo .); sum=$(printf %s \"$now\" | cksum); }}; \
             {steps}; printf '%s\\n%s' \"$sum\" \"$now\"",
            quote(file),
            self.reach.sudo()
        );
        let output = self.reach.run(&script, input.as_bytes(), self.timeout * 6).await?;
        if steps.starts_with("load")
            && output.failure.as_ref().is_some_and(|exit| exit.stderr.contains("No such file"))
        {
            return Ok((String::new(), StateFile { checksum: String::new(), text: String::new() }));
        }
        let printed = output.success().map_err(|error| self.pin_failure(error))?;
        match printed.strip_suffix('.').map(|whole| whole.splitn(3, '\n').collect::<Vec<_>>()).as_deref() {
            Some([word, checksum, text]) if !text.contains('\u{fffd}') => {
                Ok(((*word).into(), StateFile { checksum: (*checksum).into(), text: (*text).into() }))
            }
            _ => Err(self.pin_failure("it is not a text file")),
        }
    }

    /// Read only. A missing file is an empty one, as it is to HAProxy.
    pub async fn read_state_file(&self) -> Result<StateFile, Failure> {
        let file = self.on_state_file("load; echo read", "").await?.1;
        state_file::rewrite(&file.text, &ChangeId::adhoc(), &[], &BTreeSet::new())
            .map_err(|error| self.pin_failure(error))?;
        *self.state_file.lock().await = Some(file.clone());
        Ok(file)
    }

    /// Makes `pins` the change's pins. Returns whether the file had to be changed.
    pub async fn pin(
        &self,
        change: &ChangeId,
        pins: &[Pin],
        freed: &BTreeSet<RowId>,
    ) -> Result<bool, Failure> {
        // The new text ends in a dot, so that input cut short is never taken for whole.
        const SWAP: &str = "read -r expected; new=$(cat); case $new in *\"#.\") ;; *) exit 9;; esac; \
            if command -v flock >/dev/null; then exec 9</; flock -w 20 9; fi; \
            $s tee -a \"$f\" </dev/null; load; \
            if [ \"$sum\" != \"$expected\" ]; then echo stale; elif [ \"${new%??}.\" = \"$now\" ]; then echo same; else \
            $s cp -p \"$f\" \"$t\"; printf %s \"${new%??}\" | $s tee \"$t\" >/dev/null; $s mv -f \"$t\" \"$f\"; \
            load; echo swapped; fi";
        let mut cached = self.state_file.lock().await;
        let mut file = cached.take().unwrap_or(StateFile { checksum: String::new(), text: String::new() });
        for _ in 0..8 {
            let text = state_file::rewrite(&file.text, change, pins, freed)
                .map_err(|error| self.pin_failure(error))?;
            let word;
            (word, file) = self.on_state_file(SWAP, &format!("{}\n{text}#.", file.checksum)).await?;
            if file.text == text {
                *cached = Some(file);
                return Ok(word == SWAPPED);
            }
        }
        Err(self.pin_failure("something else keeps changing it"))
    }
}
