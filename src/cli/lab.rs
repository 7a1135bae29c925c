//! `hafleet lab`: a local fleet under light traffic, kept up for practice.

use super::{
    exit::{Ending, Error, Exit},
    wiring::Shell,
};
use crate::lab::{Lab, Shape};

/// The lab starts its processes synchronously, so signals are heard meanwhile only from another thread.
pub async fn start(shape: Shape) -> Result<Lab, Error> {
    let started = tokio::task::spawn_blocking(|| Lab::start(shape))
        .await
        .map_err(|error| Exit::Internal.because(error))?;
    started.map_err(|error| Exit::Refused.because(format!("cannot start the lab: {error}")))
}

pub async fn run(shell: &Shell, nodes: usize, ssh: bool, pins: bool) -> Ending {
    let lab = start(Shape { nodes, ssh, pins, outer: true, ..Shape::default() }).await?;
    let _traffic = lab.traffic(lab.entrances(), (nodes as u32 * 5).clamp(60, 400));
    let (inventory, state, first) = (lab.inventory(), lab.state_folder(), &lab.nodes[0]);
    let document = serde_json::json!({"inventory": inventory, "state_dir": state, "nodes": nodes, "outer_port": lab.entrances()[0]});
    shell.console.answer(&document, || {
        format!(
            "{nodes} HAProxy nodes are up on loopback{}, under light traffic. In another terminal:\n\n  \
             export HAFLEET_INVENTORY={} HAFLEET_STATE_DIR={}\n  \
             hafleet status\n  \
             hafleet maint @canary '*-us-east1-b*' -z b --change CR-1 --interval 5s --watch\n  \
             kill -USR2 $(cat {})    # reload a node, as Chef would\n  \
             hafleet restore CR-1 --interval 5s\n  \
             hafleet shutdown -z b --change CR-2 --interval 5s\n\n\
             Ctrl-C removes everything.\n",
            if ssh { ", each with an sshd behind a bastion" } else { "" },
            inventory.display(),
            state.display(),
            first.folder.join("haproxy.pid").display(),
        )
    });
    shell.signals.stop.cancelled().await;
    Ok(Exit::Interrupted)
}
