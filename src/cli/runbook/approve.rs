//! `approve`. It reaches no node.

use std::{fs, io::Write, path::Path};

use serde_json::json;

use super::read;
use crate::{
    cli::{
        exit::{Ending, Error, Exit},
        inspect::unless_stopped,
        wiring::Shell,
    },
    model::text,
    runbook::{LARGEST_PLAN, PlanFile, approvals},
};

pub fn plan_in(file: &Path, text: &str) -> Result<PlanFile, Error> {
    PlanFile::read(text).map_err(|why| Exit::Refused.because(format!("the plan {} {why}", file.display())))
}

pub async fn approve(shell: &Shell, path: &Path, key: &Path) -> Ending {
    let text = read(shell, path, LARGEST_PLAN)?;
    if !PlanFile::is_one(&text) {
        return Err(
            Exit::Usage.because(format!("{} is no saved plan; `plan --out` makes one", path.display()))
        );
    }
    let mut file = plan_in(path, &text)?;
    let inventory = shell.global.inventory.as_ref().map(|_| shell.load()).transpose()?;
    let settings = inventory.filter(|(it, _)| it.name == file.plan.fleet).and_then(|(it, _)| it.approvals);
    let planned =
        format!("Planned by {} at {}; checksum {}", file.plan.author, text::utc(file.plan.made), file.sha256);
    let shown =
        String::from_iter(file.plan.shown.iter().chain([&planned]).map(|line| text::clean(line) + "\n"));
    if shell.console.json {
        shell.console.remark(&shown)
    } else {
        shell.console.out(shown)
    }
    // With no terminal, the key on the command line is word enough.
    if !shell.global.yes
        && let Some(typed) =
            unless_stopped(shell, shell.world.answer("Type yes to sign it: ".into(), &["yes"])).await?
        && !["yes", "y"].contains(&&typed.trim().to_lowercase()[..])
    {
        return Err(Exit::Refused.because("not confirmed; nothing was signed"));
    }
    shell.console.flush().await;

    let signature = unless_stopped(shell, approvals::sign(&file, key))
        .await?
        .map_err(|error| Exit::Refused.because(error))?;
    // The plan may have been replaced while its reader was thinking.
    let text = read(shell, path, LARGEST_PLAN)?;
    let now = plan_in(path, &text)?;
    if now.signed != file.signed {
        return Err(Exit::Refused
            .because(format!("{} has been replaced meanwhile; nothing was added", path.display())));
    }
    file.signatures = now.signatures;
    if !file.signatures.contains(&signature) {
        let added = if text.ends_with('\n') { signature.clone() } else { format!("\n{signature}") };
        let written =
            fs::File::options().append(true).open(path).and_then(|mut it| it.write_all(added.as_bytes()));
        written.map_err(|error| Exit::Usage.because(format!("cannot write {}: {error}", path.display())))?;
        file.signatures.push(signature);
    }

    let mut said = format!("signed; the plan has {}", text::count(file.signatures.len(), "signature"));
    let mut document = json!({"sha256": file.sha256, "signatures": file.signatures.len()});
    if let Some(settings) = settings {
        let count = approvals::count(&file, &settings).await.map_err(|error| Exit::Usage.because(error))?;
        count
            .passed_over
            .iter()
            .for_each(|why| shell.console.remark(&format!("warning: {why}, and does NOT count")));
        said = format!("signed; the plan has {} of {} approvals", count.approvals.len(), settings.required);
        (document["approvals"], document["required"]) = (json!(count.approvals), json!(settings.required));
    }
    shell.console.answer(&document, || said + "\n");
    Ok(Exit::Done)
}
