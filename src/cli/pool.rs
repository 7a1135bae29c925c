//! `pool`: logs in, and lends the connections to later commands.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    pin::pin,
};

use futures::future::{Either, join_all, select};

use super::{
    args::Pool,
    detach,
    exit::{Ending, Error, Exit},
    inspect::unless_stopped,
    wiring::{Nodes, Shell, ssh_config},
};
use crate::{
    inventory::Inventory,
    model::{Diagnosis, FleetName, Node, NodeName, Severity, Topic, Via, range, text},
    transport::{
        pool::{self, Lender, PoolOperator, Terms, UnixPoolSocket},
        quote,
    },
    view,
};

pub async fn run(shell: &Shell, args: &Pool) -> Ending {
    match (args.stop, args.detach && !detach::is_the_one_to_stay()) {
        (true, _) => stop(shell).await,
        (false, true) => start_detached(shell).await,
        (false, false) => keep(shell, args).await,
    }
}

async fn stop(shell: &Shell) -> Ending {
    let (state_folder, loaded) = (shell.state_folder()?, shell.load().map(|(inventory, _)| inventory));
    let end = async |fleet: &FleetName| {
        let socket = shell.world.pool_socket(&state_folder, fleet);
        let stopped = unless_stopped(shell, pool::stop(&*socket, shell.global.timeout)).await?;
        let stopped =
            stopped.map_err(|error| Exit::Incomplete.because(format!("{error}; end its process")))?;
        let document = serde_json::json!({"fleet": fleet, "stopped": stopped.is_some()});
        shell.console.answer(&document, || view::pool::stopped(fleet, stopped.as_ref()));
        Ok::<_, Error>(())
    };
    let mut running = BTreeMap::new();
    for fleet in UnixPoolSocket::fleets_in(&state_folder) {
        let socket = shell.world.pool_socket(&state_folder, &fleet);
        let terms = unless_stopped(shell, pool::describe(&*socket, shell.global.timeout)).await?;
        running.extend(terms.ok().flatten().map(|terms| (fleet, terms.inventory)));
    }
    let is_meant = |fleet: &FleetName, file: &Path| match (&loaded, &shell.global.inventory) {
        // The file may have another `name` by now.
        (Ok(inventory), _) => *fleet == inventory.name || file == whole_path(&inventory.path),
        (Err(_), Some(named)) if named.components().count() > 1 || named.extension().is_some() => {
            file == whole_path(named)
        }
        (Err(_), Some(named)) => file.file_stem() == named.file_name() || named.as_os_str() == fleet.as_ref(),
        (Err(_), None) => true,
    };
    let (meant, others): (Vec<_>, Vec<_>) =
        running.into_iter().partition(|(fleet, file)| is_meant(fleet, file));
    let mut fleets = Vec::from_iter(meant.into_iter().map(|(fleet, _)| fleet));
    for (fleet, file) in others.iter().filter(|_| fleets.is_empty()) {
        let file = quote(&file.to_string_lossy());
        shell
            .console
            .remark(&format!("note: a pool for {fleet} is running; `-i {file} pool --stop` ends it"));
    }
    match loaded {
        Ok(inventory) if fleets.is_empty() => fleets.push(inventory.name),
        Err(_) if fleets.is_empty() => {
            let document = serde_json::json!({"fleet": null, "stopped": false});
            shell.console.answer(&document, || "No pool is running for that inventory.\n".into());
        }
        _ => {}
    }
    for fleet in &fleets {
        end(fleet).await?;
    }
    Ok(Exit::Done)
}

fn whole_path(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_default()
}

async fn start_detached(shell: &Shell) -> Ending {
    let socket = shell.pool_socket(&shell.load()?.0)?;
    let failed = |error: io::Error| Exit::Internal.because(format!("cannot start the pool: {error}"));
    let mut child = detach::start_again(shell).await.map_err(failed)?;
    match unless_stopped(shell, pool::describe(&*socket, shell.global.timeout)).await? {
        Ok(Some(terms)) if Some(terms.pid) == child.id() => Ok(Exit::done_if(terms.missed.is_empty())),
        Err(error) if error.pid == child.id() => Err(Exit::Incomplete.because(error)),
        // It has said why.
        _ => Ok(Exit::of(child.wait().await.map_err(failed)?.code())),
    }
}

async fn keep(shell: &Shell, args: &Pool) -> Ending {
    let inventory = shell.inventory(Nodes::Selected { dry_run: true }).await?;
    let mut nodes = inventory.select(&args.select.filter(&inventory)?);
    nodes.retain(|node| node.via == Via::Ssh);
    if nodes.is_empty() {
        return Err(Exit::Refused.because("a pool keeps nodes with `via = \"ssh\"`, and none is selected"));
    }
    let socket = shell.pool_socket(&inventory)?;
    let borrowers = socket.listen().map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Exit::Held.because(format!(
            "a pool for {} is running already; `{} pool --stop` ends it",
            inventory.name,
            shell.invocation()
        )),
        _ => Exit::Refused.because(format!("cannot make the pool's socket: {error}")),
    })?;
    let (clock, operator) = (shell.world.clock(), PoolOperator::new(shell.console.clone()));
    let network = shell.world.network(&inventory, shell.global.timeout, operator.clone());
    let terms = Terms {
        pid: shell.world.pid(),
        until: clock.now() + args.length,
        inventory: whole_path(&inventory.path),
        ssh_config: ssh_config(&inventory),
        nodes,
        missed: Vec::new(),
    };
    let lender = Lender::new(terms, network, operator.clone(), clock);
    let start = async {
        let missed = log_in(&lender).await;
        operator.leave();
        announce(shell, &inventory, &lender, missed)?;
        if args.detach {
            shell.console.flush().await;
            detach::leave_terminal().map_err(|error| Exit::Internal.because(error))?;
        }
        shell.signals.stop.cancelled().await;
        Ok::<_, Error>(())
    };
    let (start, serving) = (unless_stopped(shell, start), lender.serve(borrowers));
    match select(pin!(start), pin!(serving)).await {
        Either::Left((started, serving)) => {
            lender.stop();
            serving.await;
            started?.map(|()| Exit::Interrupted)
        }
        Either::Right(((), _)) if operator.has_left() => Ok(Exit::Done),
        Either::Right(((), _)) => Err(Exit::Incomplete.because("the pool ended before it had logged in")),
    }
}

/// Returns the nodes that could not be logged in to, and why.
async fn log_in(lender: &Lender) -> BTreeMap<NodeName, String> {
    let log_in = async |node: &Node| Some((node.name.clone(), lender.warm_up(node).await.err()?.to_string()));
    join_all(lender.terms().nodes.iter().map(log_in)).await.into_iter().flatten().collect()
}

fn announce(
    shell: &Shell,
    inventory: &Inventory,
    lender: &Lender,
    missed: BTreeMap<NodeName, String>,
) -> Result<(), Error> {
    lender.has_missed(missed.keys().cloned().collect());
    let terms = lender.terms();
    if missed.len() == terms.nodes.len() {
        let causes = view::pool::causes(&missed);
        return Err(Exit::Refused.because(format!("no pool was started: no login worked\n{causes}")));
    }
    let document = serde_json::json!({
        "fleet": inventory.name,
        "pid": terms.pid,
        "until": terms.until,
        "connected": terms.nodes.len() - missed.len(),
        "problems": missed,
    });
    shell.console.answer(&document, || view::pool::started(&terms, &missed, &shell.invocation()));
    Ok(())
}

/// For `doctor`. With no pool there is nothing to say.
pub async fn examine(shell: &Shell, inventory: &Inventory, nodes: &[Node]) -> Vec<Diagnosis> {
    let Ok(socket) = shell.pool_socket(inventory) else { return Vec::new() };
    let found =
        |severity, finding, fix, nodes| Diagnosis { severity, topic: Topic::Pool, finding, fix, nodes };
    let terms = match pool::describe(&*socket, shell.global.timeout).await {
        Ok(Some(terms)) => terms,
        Ok(None) => return Vec::new(),
        Err(error) => {
            let fix = Some("end its process; until then every command waits for it first");
            return vec![found(Severity::Warning, error.to_string(), fix, Vec::new())];
        }
    };
    let pooled = BTreeMap::from_iter(terms.nodes.iter().map(|node| (&node.name, node)));
    let same_config = terms.ssh_config == ssh_config(inventory);
    let (mut lent, mut changed) = (Vec::new(), Vec::new());
    for node in nodes {
        match pooled.get(&node.name) {
            Some(theirs) if same_config && *theirs == node => lent.push(node.name.clone()),
            Some(_) => changed.push(node.name.clone()),
            None => {}
        }
    }
    let mut running = format!("running as pid {} until {}", terms.pid, text::utc(terms.until));
    if !terms.missed.is_empty() {
        running += &format!("; at its start it could not log in to {}", range::fold(&terms.missed));
    }
    let stale = (!changed.is_empty()).then(|| {
        let finding = "not lent, since the inventory has changed".into();
        found(Severity::Warning, finding, Some("`hafleet pool --stop`, and start it again"), changed)
    });
    [found(Severity::Ok, running, None, lent)].into_iter().chain(stale).collect()
}
