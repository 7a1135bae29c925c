//! `plan`, `approve` and `apply`, and what `resume` needs to go on with a runbook.

mod apply;
mod approve;
mod steps;

use std::{io::Write, path::Path, sync::Arc};

pub use apply::apply;
pub use approve::approve;

use super::{
    args::{Folder, PlanArgs, Request},
    exit::{Ending, Error, Exit},
    roll,
    wiring::{Nodes, Shell},
};
use crate::{
    change::Change,
    engine::{self, Context, Current, Forecast, Setting},
    inventory::LoadError,
    model::{Action, AppliedPlan, ChangeId, Instruction, Runbook, Title, text},
    plan::runbook::RunbookPlan,
    program,
    runbook::{Assignment, LARGEST_RUNBOOK, SavedPlan, Source},
    view,
};

/// A runbook, and all else that is asked for with it.
struct Wanted {
    source: Source,
    /// The folder of its file.
    folder: String,
    change: Option<ChangeId>,
    set: Vec<Assignment>,
    reason: String,
}

impl Wanted {
    fn new(file: &Path, text: &str, request: Request) -> Result<Self, Error> {
        let Request { change, set, reason } = request;
        let source = Source::new(file, text);
        // A mistake in the file is told before any inventory or node is needed.
        source.read(&set)?;
        Ok(Self {
            source,
            folder: absolute(&file.with_file_name("."))?,
            change,
            set,
            reason: reason.unwrap_or_default(),
        })
    }
}

fn absolute(folder: &Path) -> Result<String, Error> {
    let whole = std::path::absolute(folder).map_err(|error| Exit::Usage.because(error))?;
    whole.into_os_string().into_string().map_err(|_| Exit::Usage.because("the folder's name is not UTF-8"))
}

fn read(shell: &Shell, file: &Path, limit: u64) -> Result<String, Error> {
    Ok(shell.world.read(file, limit).map_err(|source| LoadError::Read { path: file.into(), source })?)
}

/// A runbook whose every step has been planned.
struct Rehearsed {
    runbook: Arc<Runbook>,
    forecast: Forecast,
    /// As it would be recorded if nobody saved it.
    applied: AppliedPlan,
}

async fn rehearse(
    shell: &Shell,
    cx: &Context,
    current: &Current,
    wanted: &Wanted,
    folder: &Folder,
) -> Result<Rehearsed, Error> {
    let (inventory, written) = (cx.inventory(), wanted.source.read(&wanted.set)?);
    let (mut reader, mut steps, mut warnings) =
        (steps::Reader::new(&inventory, &wanted.reason), Vec::new(), Vec::new());
    for step in written.steps {
        let in_its_line = |error: Error| error.exit.because(wanted.source.fault(step.at, error.message));
        steps.push(reader.step(step.name, step.what).map_err(in_its_line)?);
        warnings.push(step.warning);
    }
    let folder = folder.path.as_deref().map_or(Ok(wanted.folder.clone()), absolute)?;
    let runbook = Arc::new(Runbook { name: written.name, folder, params: written.params, steps });
    enter(cx, &runbook, &Folder { path: None })?;
    let (author, made) = (cx.operator.clone(), cx.clock.now());
    let applied = AppliedPlan { sha256: None, author, made, shown: Vec::new(), approvals: Vec::new() };
    let (_, change) =
        program::runbook::begin(&current.change, runbook.clone(), applied.clone(), &cx.operator)?;
    let mut forecast = Box::pin(engine::forecast(cx, change, &runbook)).await?;
    forecast.plan.steps.iter_mut().zip(warnings).for_each(|(step, warning)| step.warnings.extend(warning));
    let shown = view::runbook::lines(&forecast.plan, shell.global.full);
    Ok(Rehearsed { runbook, forecast, applied: AppliedPlan { shown, ..applied } })
}

fn show(shell: &Shell, plan: &RunbookPlan, shown: &[String]) {
    shell.console.answer(plan, || shown.join("\n") + "\n");
}

pub async fn plan(shell: &Shell, PlanArgs { file, request, out, markdown }: PlanArgs) -> Ending {
    let wanted = Wanted::new(&file, &read(shell, &file, LARGEST_RUNBOOK)?, request)?;
    let cx = shell.wire(Nodes::Selected { dry_run: true }).await?;
    let current = roll::own_change(&cx, wanted.change.as_ref(), "runbook").await?;
    let Rehearsed { forecast: Forecast { plan, .. }, applied, .. } =
        rehearse(shell, &cx, &current, &wanted, &Folder { path: None }).await?;
    match markdown {
        true => shell.console.out(view::runbook::markdown(&plan, shell.global.full)),
        false => show(shell, &plan, &applied.shown),
    }
    if plan.is_refused() {
        shell.console.remark(&format!("hafleet: {}", view::runbook::refusals(&plan)));
        return Ok(Exit::Refused);
    }
    if let Some(out) = out {
        let (touches, Wanted { source, folder, reason, .. }) = (plan.footprints(), wanted);
        let (RunbookPlan { fleet, change, params, .. }, AppliedPlan { author, made, shown, .. }) =
            (plan, applied);
        save(
            &out,
            &SavedPlan {
                fleet,
                change,
                author,
                made,
                reason,
                params,
                shown,
                folder,
                runbook: source,
                touches,
            },
        )?;
        shell.console.remark(&format!("saved as {}", out.display()));
    }
    Ok(Exit::Done)
}

/// It replaces nothing but an earlier plan.
fn save(out: &Path, plan: &SavedPlan) -> Result<(), Error> {
    let write = || {
        let before =
            std::fs::metadata(out).is_ok_and(|it| it.is_file()).then(|| std::fs::read_to_string(out));
        if before.transpose()?.is_some_and(|it| !it.trim().is_empty() && !it.contains("\"sha256\": ")) {
            return Err(std::io::Error::other("it exists, and is no plan"));
        }
        std::fs::File::create(out)?.write_all(plan.sealed()?.as_bytes())
    };
    write().map_err(|error| Exit::Usage.because(format!("cannot write {}: {error}", out.display())))
}

/// From here on, commands run in the runbook's folder and have its parameters.
pub fn enter(cx: &Context, runbook: &Runbook, folder: &Folder) -> Result<(), Error> {
    let setting = Setting::of(runbook, folder.path.as_deref().map(absolute).transpose()?);
    let needs_it = runbook.steps.iter().any(|step| !step.action.commands_here().is_empty());
    if let Some(missing) = setting.folder.as_ref().filter(|it| needs_it && !Path::new(it).is_dir()) {
        let why =
            format!("the runbook's commands run in {missing}, which is no folder here; give --folder DIR");
        return Err(Exit::Refused.because(why));
    }
    cx.setting.set(setting);
    Ok(())
}

/// Says where the change's runbook is, if it has one, and makes sure that `confirmed` is a question that has been reached.
pub fn take_up(
    shell: &Shell,
    cx: &Context,
    change: &Change,
    confirmed: Option<&Title>,
    folder: &Folder,
) -> Result<(), Error> {
    let Some(progress) = change.runbook() else {
        let none = || {
            Exit::Refused.because(format!(
                "{} has no runbook that could go on, so there is nothing to confirm",
                change.id
            ))
        };
        return confirmed.map_or(Ok(()), |_| Err(none()));
    };
    // One that has been answered passes, so that the same command line can be tried again.
    let reached = progress.runbook.steps[..=progress.done].iter();
    let mut asked =
        reached.filter(|it| matches!(it.action, Action::Only { instruction: Instruction::Confirm { .. } }));
    if let Some(step) = confirmed.filter(|step| !asked.any(|it| it.name == **step)) {
        return Err(Exit::Refused
            .because(format!("{} is at {progress}, and has asked no question `{step}`", change.id)));
    }
    shell.console.remark(&format!(
        "{} is at {progress}: {}",
        change.id,
        text::clean(&progress.in_hand().text)
    ));
    enter(cx, &progress.runbook, folder)
}
