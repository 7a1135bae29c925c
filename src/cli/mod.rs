//! Arguments, wiring, signals and exit codes. Only this module reads the environment.

mod advice;
mod args;
mod confirm;
mod console;
mod demo;
mod detach;
mod diagnostics;
mod exit;
mod follow;
mod history;
mod hold;
mod import;
mod init;
mod inspect;
mod lab;
mod listener;
mod manuals;
mod neighbours;
mod old_scripts;
mod pool;
mod records;
mod reference;
mod roll;
mod rollout;
mod runbook;
mod signals;
mod tables;
mod wiring;
mod world;

use std::{ffi::OsString, path::Path, process::ExitCode, sync::Arc};

pub use args::Cli;
use args::Command;
use clap::FromArgMatches;
use console::Console;
use exit::{Ending, Exit};
use futures::future::LocalBoxFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signals::Signals;
use wiring::Shell;
pub use world::{StorePlace, World};

use crate::model::{Options, StepKind};

/// Runs the `hafleet` command with this process's arguments.
pub fn main() -> ExitCode {
    let arguments = arguments();
    let parsed = args::command().try_get_matches_from(&arguments).and_then(|it| Cli::from_arg_matches(&it));
    let Cli { global, command } = parsed.unwrap_or_else(|error| {
        let error = args::with_better_hint(error, &arguments);
        if error.use_stderr() && arguments.iter().any(|argument| argument == "--json") {
            let _ = std::io::Write::write_all(
                &mut std::io::stdout(),
                console::json_error(Exit::Usage, error.to_string().trim_end()).as_bytes(),
            );
        }
        error.exit()
    });
    // A task that dies alone would leave its node unwatched and looking fine.
    std::panic::set_hook(Box::new(|panic| {
        console::abort(&format!("internal error: {panic}"), Exit::Internal)
    }));
    raise_file_limit();
    crate::journal::use_ring_for_tls();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.unwrap_or_else(|error| console::abort(&error.to_string(), Exit::Internal));
    let exit = runtime.block_on(run(global, command));
    runtime.shutdown_background();
    console::last_words(String::new());
    ExitCode::from(exit as u8)
}

/// Linked under an old script's name, the binary is that subcommand.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let called = arguments.first().and_then(|path| Path::new(path).file_name());
    if let Some(name) =
        called.filter(|name| *name == "get-server-state" || *name == "set-server-state").map(OsString::from)
    {
        arguments.splice(..1, ["hafleet".into(), name]);
    }
    arguments
}

/// A large fleet needs more descriptors than the usual soft limit. macOS refuses "unlimited".
fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(10_240).min(1 << 20);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

async fn run(global: args::Global, command: Command) -> Exit {
    let signals = Signals::install(command.streams())
        .unwrap_or_else(|error| console::abort(&error.to_string(), Exit::Internal));
    let console = Console::new(&global, command.streams(), signals.stop.clone());
    diagnostics::show(global.verbose, console.clone());
    let world = Arc::new(world::RealWorld(console.clone()));
    run_to_end(Shell { global, console, signals, world }, command).await
}

/// Runs a command line in another world, until it ends; `stop` is its Ctrl-C, and `terminate`
/// its SIGTERM. Returns its exit code and all that it printed.
#[cfg(any(test, feature = "sim"))]
pub async fn run_in(
    world: Arc<dyn World>,
    arguments: &[String],
    stop: tokio_util::sync::CancellationToken,
    terminate: tokio_util::sync::CancellationToken,
) -> (u8, String) {
    let Cli { global, command } = match <Cli as clap::Parser>::try_parse_from(
        std::iter::once("hafleet").chain(arguments.iter().map(String::as_str)),
    ) {
        Ok(cli) => cli,
        Err(error) => return (Exit::Usage as u8, error.to_string()),
    };
    let (console, printed) = Console::captured(&global, command.streams());
    let signals = Signals::from(stop);
    let signalled = async {
        terminate.cancelled().await;
        signals.receive(Exit::Terminated);
        std::future::pending().await
    };
    let run = run_to_end(Shell { global, console, signals: signals.clone(), world }, command);
    let exit = tokio::select! { biased; never = signalled => never, exit = run => exit };
    (exit as u8, printed())
}

async fn run_to_end(shell: Shell, command: Command) -> Exit {
    let (console, signals) = (shell.console.clone(), shell.signals.clone());
    let ending = dispatch(&shell, command).await;
    console.close_screen().await;
    neighbours::finish(&console).await;
    let exit = match ending.as_ref().map_or_else(|error| error.exit, |exit| *exit) {
        Exit::Interrupted => signals.received().unwrap_or(Exit::Interrupted),
        exit => exit,
    };
    if let Err(error) = ending {
        if console.json {
            console.out(console::json_error(exit, &error.message));
        }
        console.remark(&format!("hafleet: {}", error.message));
    }
    console.flush().await;
    exit
}

/// Boxed, since one future that could be any command would need the stack of them all.
fn dispatch(shell: &Shell, command: Command) -> LocalBoxFuture<'_, Ending> {
    let rows = move |kind, rows: args::Rows, wait, weight| {
        rollout::step(
            shell,
            kind,
            rollout::Patterns::Typed(rows.patterns, rows.addresses.at),
            rows.step,
            wait,
            weight,
        )
    };
    match command {
        Command::Status { patterns, addresses, health: true, sample, select, .. } => {
            Box::pin(async move { inspect::health(shell, &patterns, &addresses.at, &select, sample).await })
        }
        Command::Status { patterns, addresses, show_addresses, live, select, .. } => Box::pin(async move {
            inspect::status(shell, &patterns, &addresses.at, &select, live, show_addresses).await
        }),
        Command::Drain { rows: given, wait } => {
            Box::pin(async move { rows(StepKind::Drain, given, wait, None).await })
        }
        Command::Maint { rows: given, drain } => {
            Box::pin(async move { rows(StepKind::Maint, given, drain, None).await })
        }
        Command::Ready { rows: given } => {
            Box::pin(async move { rows(StepKind::Ready, given, None, None).await })
        }
        Command::Weight { weight, rows: given } => {
            Box::pin(async move { rows(StepKind::Weight, given, None, Some(weight)).await })
        }
        Command::Evacuate(args) => Box::pin(rollout::evacuate(shell, args)),
        Command::Shift { shares, rows } => {
            Box::pin(async move { rollout::shift(shell, &shares, rows).await })
        }
        Command::Map(command) => Box::pin(tables::run(shell, command.into())),
        Command::Acl(command) => Box::pin(tables::run(shell, command.into())),
        Command::Roll(args) => Box::pin(roll::machines(shell, args)),
        Command::RollNodes(args) => Box::pin(roll::nodes(shell, args)),
        Command::Drill { drain, rows } => Box::pin(async move { rollout::drill(shell, rows, drain).await }),
        Command::Shutdown { wait, step } => Box::pin(async move {
            let wait = wait.or(Some(Options::SHUTDOWN_WAIT));
            rollout::step(
                shell,
                StepKind::Shutdown,
                rollout::Patterns::Typed(Vec::new(), Vec::new()),
                step,
                wait,
                None,
            )
            .await
        }),
        Command::Watch { id, forever, lock, holding } => {
            Box::pin(async move { hold::watch(shell, id, forever, &lock, &holding).await })
        }
        Command::Plan(args) => Box::pin(runbook::plan(shell, args)),
        Command::Approve { plan, key } => Box::pin(async move { runbook::approve(shell, &plan, &key).await }),
        Command::Apply(args) => Box::pin(runbook::apply(shell, args)),
        Command::Resume(args) => Box::pin(async move { rollout::resume(shell, &args).await }),
        Command::Restore(args) => Box::pin(async move { rollout::restore(shell, &args).await }),
        Command::Reapply { id, run } => Box::pin(async move { rollout::reapply(shell, id, &run).await }),
        Command::Verify { id, holding, no_traffic, addresses } => {
            Box::pin(async move { inspect::verify(shell, id, holding, &no_traffic, &addresses.at).await })
        }
        Command::Release { id, nodes, lock, dry_run } => {
            Box::pin(async move { records::release(shell, &id, &nodes, &lock, dry_run).await })
        }
        Command::Unpin { id, select, dry_run } => {
            Box::pin(async move { records::unpin(shell, &id, &select, dry_run).await })
        }
        Command::Changes { page, all } => Box::pin(history::changes(shell, page, all)),
        Command::Log { patterns, since } => {
            Box::pin(async move { history::log(shell, &patterns, since).await })
        }
        Command::Prune { older_than, dry_run } => Box::pin(history::prune(shell, older_than, dry_run)),
        Command::Report { id } => Box::pin(async move { history::report(shell, &id).await }),
        Command::Migrate { id } => Box::pin(async move { records::migrate(shell, &id).await }),
        Command::Pool(pool) => Box::pin(async move { pool::run(shell, &pool).await }),
        Command::Doctor(select) => Box::pin(async move { inspect::doctor(shell, &select).await }),
        Command::Nodes(select) => Box::pin(async move { inspect::nodes(shell, &select).await }),
        Command::Init(args) => Box::pin(init::run(shell, args)),
        Command::Import(import) => Box::pin(async move { import::run(shell, import).await }),
        Command::GetServerState { old, filter } => {
            Box::pin(async move { old_scripts::get(shell.clone(), old, filter).await })
        }
        Command::SetServerState(set) => Box::pin(async move { old_scripts::set(shell.clone(), set).await }),
        Command::Demo => Box::pin(async move { demo::run(shell).await }),
        Command::Lab { nodes, ssh, pins } => {
            Box::pin(async move { lab::run(shell, nodes.into(), ssh, pins).await })
        }
        Command::Manuals { folder } => Box::pin(async move { manuals::write(&folder) }),
    }
}
