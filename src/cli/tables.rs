//! `map` and `acl`.

use super::{
    args::{StepArgs, TableCommand},
    exit::{Ending, Error, Exit},
    inspect::unless_stopped,
    rollout::{self, Heading, Patterns},
    wiring::{Nodes, Shell},
};
use crate::{
    engine,
    inventory::Inventory,
    model::{Ask, ChangeId, EntryAsk, Invalid, StepKind},
    program,
    view::tables::Shown,
};

pub fn ask(inventory: &Inventory, entry: Result<EntryAsk, Invalid>, args: &StepArgs) -> Result<Ask, Error> {
    let (ask, _) =
        rollout::ask(inventory, StepKind::Entry, Patterns::Typed(Vec::new(), Vec::new()), args, None)?;
    Ok(Ask { entry: Some(entry?), ..ask })
}

pub async fn run(shell: &Shell, command: TableCommand) -> Ending {
    match command {
        TableCommand::Step(entry, args) => {
            let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
            let ask = Ask { expires: rollout::deadline(&cx, &args), ..ask(&cx.inventory(), entry, &args)? };
            let current = cx.current_or_new(&args.joining.change.unwrap_or_else(ChangeId::adhoc)).await?;
            let program = program::step(&current.change, ask, Vec::new())?;
            rollout::carry_out(shell, &cx, current, program, &args.run, Heading::Plan).await
        }
        TableCommand::Show(kind, name, select) => {
            let cx = shell.wire(Nodes::Selected { dry_run: false }).await?;
            let nodes = cx.inventory().select(&select.filter(&cx.inventory())?);
            let listings = unless_stopped(shell, engine::tables::show(&cx, &nodes, kind, &name)).await?;
            let listings = listings.map_err(|why| Exit::Refused.because(why))?;
            let shown = Shown::new(&name, &listings);
            shell.console.answer(&shown, || shown.render(shell.global.full));
            Ok(Exit::done_if(listings.unknown.is_empty()))
        }
    }
}
