//! Runbooks in a lab's folder, and the keys that approve them.

use std::{fs, path::Path};

use super::{Rig, sh};

impl Rig {
    /// Writes `r.toml`. Each step is `NAME KEY TEXT`, and a `do` that moves something does so at once.
    pub fn runbook(&self, params: &[&str], steps: &[&str]) {
        let step = |step: &&str| {
            let [name, key, text] = Vec::from_iter(step.splitn(3, ' '))[..] else { panic!("{step}") };
            let is_unpaced = key == "do" && !text.starts_with("verify") && !text.contains("--wave");
            let pace = if is_unpaced { " --wave 100% --interval 0" } else { "" };
            format!("[[steps]]\nname = {name:?}\n{key} = {:?}\n", format!("{text}{pace}"))
        };
        let text =
            format!("name = \"r\"\nparams = {params:?}\n{}", String::from_iter(steps.iter().map(step)));
        fs::write(self.folder.join("r.toml"), text).unwrap();
    }

    /// Copies one of the project's runbooks here, with no pauses.
    pub fn shipped_runbook(&self, name: &str) {
        let text =
            fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("runbooks").join(name)).unwrap();
        let text = text.replace("interval 60s", "interval 0").replace("30s", "200ms").replace("10m", "200ms");
        fs::write(self.folder.join(name), text).unwrap();
    }

    /// Makes the keys `alice`, `bob` and `stranger`, and asks for the first two's approval.
    pub fn wants_two_approvals(&self) {
        sh(
            &self.folder,
            "for who in alice bob stranger; do ssh-keygen -q -t ed25519 -N '' -f $who; done
             for who in alice bob; do echo $who $(cat $who.pub); done > allowed_signers",
        );
        self.edit_inventory(|text| text + "\n[approvals]\nsigners = \"allowed_signers\"\nrequired = 2\n");
    }
}
