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

/// Signatures that share a key or a principal, directly or through another, may be one person's, and count once.
pub async fn count(plan: &PlanFile, settings: &Approvals) -> io::Result<Count> {
    let listed = read_signers(settings)?;
    // To ssh-keygen a byte order mark is a part of the first name.
    let lines = Vec::from_iter(text::without_bom(&listed).lines());
    let signed = plan.signatures.iter().map(|signature| Signed::new(plan, signature));
    let signed = signed.collect::<io::Result<Vec<_>>>()?;
    let mut names = Vec::new();
    for signed in &signed {
        names.push(signed.names_in(&lines).await?);
    }
    let (mut count, mut people) = (Count::default(), Vec::<(Approval, BTreeSet<String>)>::new());
    for ((signed, own), number) in signed.iter().zip(&names).zip(1..) {
        if signed.ask("check-novalidate", &[], &[]).await?.is_none() {
            count.passed_over.push(format!("signature {number} is not of this plan"));
            continue;
        }
        let (mut first, mut marks) = (None, BTreeSet::new());
        // A pattern such as `*@example.com` lets a key sign under another signer's name too.
        for name in own.iter().chain(names.iter().flatten().filter(|it| !own.contains(it))) {
            if let Some(key) = signed.key_if_good_for(name, &lines).await? {
                marks.extend([name.to_lowercase(), key.clone()]);
                first.get_or_insert(Approval { principal: name.clone(), key });
            }
        }
        let Some(approval) = first else {
            count.passed_over.push(format!("signature {number} is by a key that `signers` does not allow"));
            continue;
        };
        let same = Vec::from_iter(people.extract_if(.., |(_, theirs)| !theirs.is_disjoint(&marks)));
        let shared = same.iter().flat_map(|(_, theirs)| theirs.intersection(&marks));
        let again = format!("signature {number} is of {} again", text::join(shared, ", "));
        count.passed_over.extend((!same.is_empty()).then_some(again));
        let approval = same.first().map_or(approval, |(first, _)| first.clone());
        marks.extend(same.into_iter().flat_map(|(_, theirs)| theirs));
        people.push((approval, marks));
    }
    Ok(Count { approvals: people.into_iter().map(|(approval, _)| approval).collect(), ..count })
}

/// A plan and one signature, as files for ssh-keygen.
struct Signed(tempfile::TempDir);

impl Signed {
    fn new(plan: &PlanFile, signature: &str) -> io::Result<Self> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("plan"), &plan.signed)?;
        fs::write(folder.path().join("signature"), signature)?;
        Ok(Self(folder))
    }

    /// What ssh-keygen prints if it succeeds, with these lines of `allowed_signers`.
    async fn ask(&self, action: &str, signers: &[&str], more: &[&str]) -> io::Result<Option<String>> {
        fs::write(self.0.path().join("signers"), signers.join("\n") + "\n")?;
        let Output { status, stdout, .. } = ssh_keygen(action)
            .current_dir(&self.0)
            .args(["-s", "signature", "-f", "signers"])
            .args(more)
            .stdin(Stdio::from(fs::File::open(self.0.path().join("plan"))?))
            .output()
            .await
            .map_err(not_started)?;
        Ok(status.success().then(|| String::from_utf8_lossy(&stdout).into_owned()))
    }

    /// The principals of every line that has the key. ssh-keygen stops at the first, so those are found by halving.
    async fn names_in(&self, signers: &[&str]) -> io::Result<Vec<String>> {
        let (mut names, mut parts) = (Vec::new(), vec![signers]);
        while let Some(part) = parts.pop() {
            match (self.ask("find-principals", part, &[]).await?, part.split_at(part.len() / 2)) {
                (Some(found), ([], _)) => names.extend(found.lines().map(String::from)),
                (Some(_), (first, second)) => parts.extend([second, first]),
                (None, _) => {}
            }
        }
        Ok(names)
    }

    async fn key_if_good_for(&self, name: &str, signers: &[&str]) -> io::Result<Option<String>> {
        // It prints `Good "hafleet" signature for NAME with TYPE key FINGERPRINT`.
        let good = self.ask("verify", signers, &["-I", name]).await?;
        Ok(good.and_then(|it| it.split_whitespace().last().map(String::from)))
    }
}

fn read_signers(settings: &Approvals) -> io::Result<String> {
    let listed = fs::File::open(&settings.signers).and_then(|file| read_text(file, LARGEST_INPUT));
    listed.map_err(|error| io::Error::other(format!("cannot read {}: {error}", settings.signers.display())))
}

/// How many keys the file lists.
pub fn signer_lines(settings: &Approvals) -> io::Result<usize> {
    let is_a_key = |line: &&str| !line.is_empty() && !line.starts_with('#');
    Ok(text::without_bom(&read_signers(settings)?).lines().map(str::trim).filter(is_a_key).count())
}
