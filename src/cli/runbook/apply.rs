//! `apply`.

use super::{Rehearsed, Wanted, approve::plan_in, read, rehearse, show};
use crate::{
    change::Change,
    cli::{
        args::{ApplyArgs, Request, Run},
        exit::{Ending, Error, Exit},
        roll,
        rollout::{self, Heading},
        wiring::{Nodes, Shell},
    },
    engine::{self, Context},
    journal::List,
    model::{AppliedPlan, Approval, Event, Guard, text},
    plan::runbook::RunbookPlan,
    program,
    runbook::{LARGEST_PLAN, PlanFile, SavedPlan, approvals},
    view,
};

const MOST_DIFFERENCES: usize = 30;

pub async fn apply(shell: &Shell, args: ApplyArgs) -> Ending {
    let ApplyArgs { file, request, folder, allow, dry_run, watch, holding } = args;
    if let Some(guard) = allow.iter().find(|it| **it != Guard::Unapproved) {
        return Err(Exit::Usage.because(format!("--allow {guard} belongs in the step that needs it")));
    }
    let text = read(shell, &file, LARGEST_PLAN)?;
    let saved = PlanFile::is_one(&text).then(|| plan_in(&file, &text)).transpose()?;
    let wanted = match &saved {
        Some(saved) => wanted_by(&saved.plan, request)?,
        None => Wanted::new(&file, &text, request)?,
    };
    let cx = shell.wire(Nodes::Selected { dry_run }).await?;
    if let Some(fleet) = saved.as_ref().map(|it| &it.plan.fleet).filter(|it| **it != cx.inventory().name) {
        return Err(Exit::Refused
            .because(format!("the plan is for the fleet {fleet}, not for {}", cx.inventory().name)));
    }
    let current = roll::own_change(&cx, wanted.change.as_ref(), "runbook").await?;
    if let Some(saved) = &saved {
        refuse_a_replay(&cx, &current.change, saved).await?;
    }
    let (approvals, overridden) = approvals_of(shell, &cx, saved.as_ref(), !allow.is_empty()).await?;

    let rehearsed =
        rehearse(shell, &cx, &current, &wanted, &folder).await.map_err(|error| match error.exit {
            // Its words meant something when it was made.
            Exit::Usage if saved.is_some() => {
                Exit::Refused.because(format!("the plan is stale: {}", error.message))
            }
            _ => error,
        });
    let Rehearsed { mut runbook, forecast, mut applied } = rehearsed?;
    let plan = &forecast.plan;
    let shown = applied.shown.clone();
    if let Some(PlanFile { plan: saved, sha256, .. }) = saved {
        refuse_if_stale(shell, plan, &saved)?;
        for (step, touches) in std::sync::Arc::make_mut(&mut runbook).steps.iter_mut().zip(saved.touches) {
            step.planned = Some(touches);
        }
        applied = AppliedPlan {
            sha256: Some(sha256),
            author: saved.author,
            made: saved.made,
            shown: saved.shown,
            approvals,
        };
    }
    if !plan.is_refused() || dry_run || shell.console.json {
        show(shell, plan, &shown);
    }
    if plan.is_refused() {
        return Err(if forecast.meets_a_claim { Exit::Held } else { Exit::Refused }
            .because(view::runbook::refusals(plan)));
    }
    if dry_run {
        return Ok(Exit::Done);
    }
    if shell.console.json && !shell.global.yes {
        shell.console.remark(&shown.join("\n"));
    }
    let action = format!(
        "About to apply the runbook {} in fleet {}, change {}.",
        plan.runbook, plan.fleet, plan.change
    );
    shell.confirm(&action, "nodes", plan.nodes().len()).await?;

    let (begins, change) = program::runbook::begin(&current.change, runbook, applied, &cx.operator)?;
    let mut program = engine::step_in_hand(&cx, &change, &|own| own, None).await?.unwrap_or_default();
    program.opening.splice(..0, [begins].into_iter().chain(overridden));
    rollout::carry_out(
        shell,
        &cx,
        current,
        program,
        &Run { watch, holding, ..Run::default() },
        Heading::Confirmed,
    )
    .await
}

fn wanted_by(plan: &SavedPlan, Request { change, set, reason }: Request) -> Result<Wanted, Error> {
    if change.is_some_and(|id| id != plan.change) || !set.is_empty() || reason.is_some() {
        return Err(Exit::Usage.because(format!(
            "a saved plan has its own change ({}), parameters and reason; for others, make a new plan",
            plan.change
        )));
    }
    Ok(Wanted {
        source: plan.runbook.clone(),
        folder: plan.folder.clone(),
        change: Some(plan.change.clone()),
        set: plan.assignments(),
        reason: plan.reason.clone(),
    })
}

async fn refuse_a_replay(cx: &Context, change: &Change, saved: &PlanFile) -> Result<(), Error> {
    let pruned = cx.catalog.store.lines(List::AppliedPlans(&change.fleet)).await?;
    if !change.plans.contains(&saved.sha256) && !pruned.contains(&saved.sha256) {
        return Ok(());
    }
    let advice = match change.runbook() {
        Some(progress) => format!("{0} is at {progress}, and `resume {0}` goes on", change.id),
        None => "make a new one".into(),
    };
    Err(Exit::Refused.because(format!("this plan has been applied already, and a plan runs once; {advice}")))
}

/// Who has approved, and the record of the override if they are too few and that `is_allowed`.
async fn approvals_of(
    shell: &Shell,
    cx: &Context,
    saved: Option<&PlanFile>,
    is_allowed: bool,
) -> Result<(Vec<Approval>, Option<Event>), Error> {
    let inventory = cx.inventory();
    let Some(settings) = &inventory.approvals else { return Ok((Vec::new(), None)) };
    let count = match saved {
        Some(saved) => approvals::count(saved, settings).await,
        None => Ok(approvals::Count::default()),
    };
    // The override is for when the usual way is broken.
    let count =
        count.or_else(
            |error| if is_allowed { Ok(Default::default()) } else { Err(Exit::Refused.because(error)) },
        )?;
    count
        .passed_over
        .iter()
        .for_each(|why| shell.console.remark(&format!("warning: {why}, and does NOT count")));
    let names = text::join(count.approvals.iter().map(|it| &it.principal), ", ");
    let by = if names.is_empty() { names } else { format!(" ({names})") };
    let detail = format!("the plan has {} of {} approvals{by}", count.approvals.len(), settings.required);
    match (count.approvals.len() >= settings.required.get(), is_allowed) {
        (true, _) => Ok((count.approvals, None)),
        (false, true) => Ok((count.approvals, Some(Event::Override { guard: Guard::Unapproved, detail }))),
        (false, false) => Err(Exit::Refused.because(format!(
            "refused; nothing was changed\nunapproved (override with --allow unapproved):\n  {detail}; `plan --out` saves one, and `approve` signs it"
        ))),
    }
}

fn refuse_if_stale(shell: &Shell, plan: &RunbookPlan, saved: &SavedPlan) -> Result<(), Error> {
    let mut differences = plan.differences(&saved.touches);
    if differences.is_empty() {
        return Ok(());
    }
    view::shorten(&mut differences, if shell.global.full { usize::MAX } else { MOST_DIFFERENCES });
    // A node that does not answer has no rows either.
    let refusals = plan
        .steps
        .iter()
        .flat_map(|it| &it.refusals)
        .take(3)
        .map(|why| format!("\nand it would be refused: {why}"));
    let lines = differences.iter().map(|it| format!("\n  {}", text::clean(it))).chain(refusals);
    Err(Exit::Refused.because(format!(
        "the plan is stale; nothing was changed. Make a new one{}",
        String::from_iter(lines)
    )))
}
