//! `hafleet import`.

use std::io::IsTerminal;

use super::{
    args::Import,
    exit::{Ending, Exit},
    wiring::Shell,
};
use crate::{
    inventory::{self, LARGEST_INPUT, Mapping, read_text},
    model::text::count,
};

pub async fn run(shell: &Shell, import: Import) -> Ending {
    let file = import.file.filter(|file| file.as_os_str() != "-");
    let source = file.as_ref().map_or("standard input".into(), |file| file.display().to_string());
    if file.is_none() && std::io::stdin().is_terminal() {
        shell.console.remark("reading standard input; Ctrl-D ends it");
    }
    let read = tokio::task::spawn_blocking(|| match file {
        Some(file) => std::fs::File::open(file).and_then(|file| read_text(file, LARGEST_INPUT)),
        None => read_text(std::io::stdin(), LARGEST_INPUT),
    });
    let read = shell
        .signals
        .stop
        .run_until_cancelled(read)
        .await
        .and_then(Result::ok)
        .ok_or(Exit::Interrupted.because("interrupted"))?;
    let input = read.map_err(|error| Exit::Usage.because(format!("cannot read {source}: {error}")))?;
    let mapping = Mapping { zone: import.zone_from, role: import.role_from, host: import.host_from };
    let imported = inventory::import(import.format, &input, &mapping, &import.name);
    let (text, findings) = imported.map_err(|error| Exit::Usage.because(format!("{source}: {error}")))?;
    shell.console.out(text);
    findings.warnings.iter().for_each(|warning| shell.console.remark(&format!("warning: {warning}")));
    let dead = if findings.dead > 0 {
        format!("; left out {}", count(findings.dead, "dead instance"))
    } else {
        String::new()
    };
    shell.console.remark(&format!("imported {}{dead}", count(findings.nodes.len(), "node")));
    Ok(Exit::Done)
}
