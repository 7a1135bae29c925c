//! `hafleet import`.

use std::io::IsTerminal;

use super::{
    args::Import,
    exit::{Ending, Exit},
    inspect::unless_stopped,
    wiring::Shell,
};
use crate::{
    inventory::{self, Format, LARGEST_INPUT, Mapping, kubectl, read_text},
    model::text::count,
};

pub async fn run(shell: &Shell, import: Import) -> Ending {
    if import.context.is_some() && import.format != Format::Pods {
        return Err(Exit::Usage.because("--context is only for `import pods`"));
    }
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
    let in_source = |error| Exit::Usage.because(format!("{source}: {error}"));
    let mut findings = inventory::find(import.format, &input, &mapping, false).map_err(in_source)?;
    if import.format == Format::Pods {
        unless_stopped(shell, kubectl::complete(&mut findings, import.context)).await?.map_err(in_source)?;
    }
    findings.warnings.iter().for_each(|warning| shell.console.remark(&format!("warning: {warning}")));
    shell.console.out(inventory::write(import.format, &findings, &import.name).map_err(in_source)?);
    let dead = if findings.dead > 0 {
        format!("; left out {}", count(findings.dead, "dead instance"))
    } else {
        String::new()
    };
    shell.console.remark(&format!("imported {}{dead}", count(findings.nodes.len(), "node")));
    Ok(Exit::Done)
}
