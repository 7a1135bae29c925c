//! Signs a plan, and counts who has. ssh-keygen does both, so keys, agents and `allowed_signers` are as OpenSSH has them.

use std::{
    collections::BTreeSet,
    fs, io,
    path::Path,
    process::{Output, Stdio},
};

use tokio::process::Command;

use super::PlanFile;
use crate::{
    inventory::{Approvals, LARGEST_INPUT, read_text},
    model::{Approval, text},
};

/// A signature that was made for anything else is none of a plan.
const NAMESPACE: &str = "hafleet";

fn ssh_keygen(action: &str) -> Command {
    let mut command = Command::new("ssh-keygen");
    command.args(["-Y", action, "-n", NAMESPACE]).kill_on_drop(true);
    command
}

fn not_started(error: io::Error) -> io::Error {
    io::Error::other(format!("ssh-keygen cannot be run: {error}"))
}

/// ssh-keygen has the terminal meanwhile, for a passphrase, a PIN or a touch.
pub async fn sign(plan: &PlanFile, key: &Path) -> io::Result<String> {
    let folder = tempfile::tempdir()?;
    let message = folder.path().join("plan");
    fs::write(&message, &plan.signed)?;
    let status =
        ssh_keygen("sign").args(["-q", "-f"]).args([key, &message]).status().await.map_err(not_started)?;
    if !status.success() {
        return Err(io::Error::other(format!("ssh-keygen could not sign with {}", key.display())));
    }
    fs::read_to_string(message.with_extension("sig"))
}

#[derive(Default)]
pub struct Count {
    pub approvals: Vec<Approval>,
    /// Why each of the other signatures does not count.
    pub passed_over: Vec<String>,
}

/// A signature that is good, with every name that its key has.
struct Signer {
    key: String,
    principals: Vec<String>,
}

/// Signatures that share a key or a principal, directly or through another, may be one person's, and count once.
pub async fn count(plan: &PlanFile, settings: &Approvals) -> io::Result<Count> {
    let listed = fs::File::open(&settings.signers).and_then(|file| read_text(file, LARGEST_INPUT));
    let listed = listed
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", settings.signers.display())))?;
    let folder = tempfile::tempdir()?;
    // To ssh-keygen a byte order mark is a part of the first name.
    fs::write(folder.path().join("signers"), text::without_bom(&listed).replace("\r\n", "\n"))?;
    fs::write(folder.path().join("plan"), &plan.signed)?;
    let (mut count, mut people) = (Count::default(), Vec::<(Approval, BTreeSet<String>)>::new());
    for (signature, number) in plan.signatures.iter().zip(1..) {
        fs::write(folder.path().join("signature"), signature)?;
        let Signer { key, principals } = match signer(folder.path()).await? {
            Ok(signer) => signer,
            Err(why) => {
                count.passed_over.push(format!("signature {number} {why}"));
                continue;
            }
        };
        let mut marks =
            BTreeSet::from_iter(principals.iter().map(|it| it.to_lowercase()).chain([key.clone()]));
        let same = Vec::from_iter(people.extract_if(.., |(_, theirs)| !theirs.is_disjoint(&marks)));
        let shared = same.iter().flat_map(|(_, theirs)| theirs.intersection(&marks));
        let again = format!("signature {number} is of {} again", text::join(shared, ", "));
        count.passed_over.extend((!same.is_empty()).then_some(again));
        let approval = same
            .first()
            .map_or(Approval { principal: principals.join(","), key }, |(first, _)| first.clone());
        marks.extend(same.into_iter().flat_map(|(_, theirs)| theirs));
        people.push((approval, marks));
    }
    Ok(Count { approvals: people.into_iter().map(|(approval, _)| approval).collect(), ..count })
}

async fn signer(folder: &Path) -> io::Result<Result<Signer, &'static str>> {
    let ask = async |action: &str, more: &[&str]| {
        let mut command = ssh_keygen(action);
        command.current_dir(folder).args(["-s", "signature"]).args(more);
        let Output { status, stdout, .. } = command
            .stdin(Stdio::from(fs::File::open(folder.join("plan"))?))
            .output()
            .await
            .map_err(not_started)?;
        io::Result::Ok(status.success().then(|| String::from_utf8_lossy(&stdout).into_owned()))
    };
    if ask("check-novalidate", &[]).await?.is_none() {
        return Ok(Err("is not of this plan"));
    }
    let (named, mut signer) = (ask("find-principals", &["-f", "signers"]).await?, None::<Signer>);
    for principal in named.iter().flat_map(|it| it.lines()) {
        // It prints `Good "hafleet" signature for NAME with TYPE key FINGERPRINT`.
        let good = ask("verify", &["-f", "signers", "-I", principal]).await?;
        if let Some(key) = good.as_ref().and_then(|it| it.split_whitespace().last()) {
            signer
                .get_or_insert(Signer { key: key.into(), principals: Vec::new() })
                .principals
                .push(principal.into());
        }
    }
    Ok(signer.ok_or("is by a key that `signers` does not allow"))
}
