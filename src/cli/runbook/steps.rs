//! What a runbook's steps mean. A `do` is read as the command line is.

use clap::{CommandFactory, FromArgMatches, parser::ValueSource};

use crate::{
    cli::{
        args::{Cli, Command, Rows, StepArgs, TableCommand},
        exit::{Error, Exit},
        inspect, roll,
        rollout::{self, Patterns},
        tables,
    },
    inventory::Inventory,
    model::{Action, Ask, Guard, Instruction, Options, Period, RunbookStep, StepKind, Title, Weight, text},
    runbook::What,
    transport::quote,
};

const VERBS: [&str; 13] = [
    "drain",
    "maint",
    "ready",
    "up",
    "weight",
    "shift",
    "map",
    "acl",
    "shutdown",
    "roll",
    "roll-nodes",
    "verify",
    "restore",
];
/// Arguments, by their ids, that are about a whole run. `yes` is not among them, since it changes nothing.
const NOT_IN_A_STEP: [&str; 18] = [
    "inventory",
    "state_dir",
    "local_store",
    "json",
    "plain",
    "full",
    "verbose",
    "poll",
    "timeout",
    "change",
    "dry_run",
    "watch",
    "length",
    "metrics",
    "take_over",
    "unknown_run",
    "no_undo",
    "path",
];

pub struct Reader<'a> {
    inventory: &'a Inventory,
    /// For the steps that give none.
    reason: &'a str,
    cli: clap::Command,
}

impl<'a> Reader<'a> {
    pub fn new(inventory: &'a Inventory, reason: &'a str) -> Self {
        Self { inventory, reason, cli: Cli::command() }
    }

    pub fn step(&mut self, name: Title, what: What) -> Result<RunbookStep, Error> {
        let (only, step) = (|instruction| Action::Only { instruction }, name.clone());
        let (text, action) = match what {
            What::Do(words) => (text::join(words.iter().map(|word| quote(word)), " "), self.action(&words)?),
            What::Run(command, timeout) => {
                (format!("run {command}"), only(Instruction::Command { step, command, timeout }))
            }
            What::Confirm(question) => {
                (format!("ask: {question}"), only(Instruction::Confirm { step, question }))
            }
            What::Wait(length) => (format!("wait {length}"), only(Instruction::Wait { length })),
        };
        if action.options().is_some_and(|it| it.allow.contains(&Guard::Unapproved)) {
            return Err(
                Exit::Usage.because("a step cannot approve itself: give --allow unapproved to `apply`")
            );
        }
        Ok(RunbookStep { name, text, action, planned: None })
    }

    fn action(&mut self, words: &[String]) -> Result<Action, Error> {
        let inventory = self.inventory;
        let of_rows = |kind, rows: Rows, wait, weight| {
            hold(inventory, kind, Patterns::Typed(rows.patterns, rows.addresses.at), &rows.step, wait, weight)
        };
        let mut action = match self.parse(words)? {
            Command::Drain { rows, wait } => of_rows(StepKind::Drain, rows, wait, None)?,
            Command::Maint { rows, drain } => of_rows(StepKind::Maint, rows, drain, None)?,
            Command::Ready { rows } => of_rows(StepKind::Ready, rows, None, None)?,
            Command::Weight { weight, rows } => of_rows(StepKind::Weight, rows, None, Some(weight))?,
            Command::Shift { shares, rows } => {
                let [share] = shares[..] else {
                    return Err(Exit::Usage
                        .because("a step shifts to one share; give each a step, with a `wait` between"));
                };
                let mut action = of_rows(StepKind::Weight, rows, None, None)?;
                if let Action::Hold { ask, .. } = &mut action {
                    ask.shift = Some(share);
                }
                action
            }
            Command::Map(command) => of_an_entry(inventory, command.into())?,
            Command::Acl(command) => of_an_entry(inventory, command.into())?,
            Command::Shutdown { wait, step } => {
                let (none, wait) =
                    (Patterns::Typed(Vec::new(), Vec::new()), wait.or(Some(Options::SHUTDOWN_WAIT)));
                hold(inventory, StepKind::Shutdown, none, &step, wait, None)?
            }
            Command::Roll(args) => Action::Roll { order: roll::order_of_machines(inventory, &args)?.into() },
            Command::RollNodes(args) => {
                Action::Roll { order: roll::order_of_nodes(inventory, &args)?.into() }
            }
            Command::Restore(args) => Action::Restore {
                select: (!args.select.is_everything()).then(|| args.select.filter(inventory)).transpose()?,
                options: args.run.over(Options::default()).into(),
                reason: args.reason,
            },
            Command::Verify { holding, no_traffic, addresses, .. } => {
                let no_traffic = inspect::resolve(inventory, &no_traffic, &addresses.at)?;
                Action::Only { instruction: Instruction::Check { holding, no_traffic } }
            }
            _ => return Err(no_step(&words[0])),
        };
        let reason = match &mut action {
            Action::Hold { ask, .. } => Some(&mut ask.reason),
            Action::Restore { reason, .. } => Some(reason),
            Action::Roll { order } => Some(&mut order.roll.reason),
            Action::Only { .. } => None,
        };
        reason.into_iter().filter(|it| it.is_empty()).for_each(|reason| *reason = self.reason.into());
        Ok(action)
    }

    fn parse(&mut self, words: &[String]) -> Result<Command, Error> {
        let verb = words.first().map_or("", String::as_str);
        if !VERBS.contains(&verb) {
            return Err(no_step(verb));
        }
        let id = ["verify", "restore"].contains(&verb).then_some("ID");
        let line = ["hafleet", verb].into_iter().chain(id).chain(words[1..].iter().map(String::as_str));
        let unreadable = |error: clap::Error| {
            let said = error.to_string();
            let cause = text::join(
                said.lines().take_while(|it| !it.starts_with("Usage:") && !it.starts_with("For more")),
                " ",
            );
            let cause = text::join(cause.trim_start_matches("error:").split_whitespace(), " ");
            let hint = if id.is_some() && cause.contains("unexpected argument") {
                " (a step names no change)"
            } else {
                ""
            };
            Exit::Usage.because(if error.use_stderr() { cause + hint } else { "help is no step".into() })
        };
        let matches = self.cli.try_get_matches_from_mut(line).map_err(unreadable)?;
        let (mut command, mut given) = (&self.cli, &matches);
        while let Some((name, inner)) = given.subcommand() {
            (command, given) = (command.find_subcommand(name).ok_or_else(|| no_step(verb))?, inner);
        }
        let is_misplaced = |it: &&clap::Arg| {
            NOT_IN_A_STEP.contains(&it.get_id().as_str())
                && given.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        match command.get_arguments().find(is_misplaced).and_then(clap::Arg::get_long) {
            Some(flag) => {
                Err(Exit::Usage.because(format!("--{flag} is about a whole run, so a step cannot have it")))
            }
            None => Ok(Cli::from_arg_matches(&matches).map_err(unreadable)?.command),
        }
    }
}

fn no_step(verb: &str) -> Error {
    let hint = text::did_you_mean(verb, VERBS);
    Exit::Usage.because(format!("`{verb}` cannot be a step; a `do` is one of {}{hint}", VERBS.join(", ")))
}

fn hold(
    inventory: &Inventory,
    kind: StepKind,
    patterns: Patterns,
    args: &StepArgs,
    wait: Option<Period>,
    weight: Option<Weight>,
) -> Result<Action, Error> {
    let (ask, words) = rollout::ask(inventory, kind, patterns, args, wait)?;
    Ok(Action::Hold { ask: Ask { weight, ..ask }.into(), words, expires: args.expires })
}

fn of_an_entry(inventory: &Inventory, command: TableCommand) -> Result<Action, Error> {
    let TableCommand::Step(entry, args) = command else { return Err(no_step("show")) };
    Ok(Action::Hold {
        ask: tables::ask(inventory, entry, &args)?.into(),
        words: Vec::new(),
        expires: args.expires,
    })
}
