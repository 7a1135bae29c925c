//! The order of `--help`: commands by their job, and each command's everyday flags before the rest.

use std::fmt::Write;

use clap::{Command, CommandFactory};

use super::Cli;

/// Each job with its commands, and each command with the flags that most of its runs need.
pub const GROUPS: &[(&str, &[(&str, &str)])] = &[
    (
        "Every day",
        &[
            ("status", "zone health live"),
            ("drain", "zone change wait dry-run"),
            ("maint", "zone change drain watch dry-run"),
            ("ready", "zone change dry-run"),
            ("restore", "wave interval dry-run"),
            ("changes", "all"),
        ],
    ),
    (
        "Getting started",
        &[
            ("init", "socket"),
            ("import", "name zone-from role-from"),
            ("doctor", "zone"),
            ("nodes", "zone role"),
            ("lab", "nodes ssh pins"),
            ("demo", ""),
        ],
    ),
    (
        "Deploys",
        &[
            ("roll", "run undo-run batch change dry-run"),
            ("roll-nodes", "run zone wave reboot dry-run"),
            ("weight", "zone change dry-run"),
            ("shift", "change ramp-interval on-gate-failure dry-run"),
            ("map", "zone change dry-run"),
        ],
    ),
    ("Incidents", &[("evacuate", "reason watch dry-run"), ("log", "since"), ("acl", "zone change dry-run")]),
    (
        "Zones and runbooks",
        &[
            ("shutdown", "zone change watch dry-run"),
            ("drill", "zone for gate-query dry-run"),
            ("plan", "change set out"),
            ("approve", "key"),
            ("apply", "change set watch dry-run"),
            ("pool", "for detach stop"),
        ],
    ),
    (
        "An open change",
        &[
            ("verify", "holding no-traffic"),
            ("watch", "for forever metrics"),
            ("resume", "confirm take-over dry-run"),
            ("reapply", "wave interval dry-run"),
            ("report", ""),
            ("release", "node dry-run"),
        ],
    ),
    (
        "Upkeep",
        &[("prune", "older-than dry-run"), ("unpin", "zone dry-run"), ("migrate", ""), ("manuals", "")],
    ),
    ("The old scripts", &[("get-server-state", ""), ("set-server-state", "change dry-run")]),
];

/// The command line as `--help` and the manuals show it.
pub fn command() -> Command {
    // clap lists the arguments that have no heading first.
    let mut cli = ["inventory", "yes"]
        .iter()
        .fold(Cli::command(), |cli, id| cli.mut_arg(id, |it| it.help_heading(None)));
    let (heading, literal) = (*cli.get_styles().get_header(), *cli.get_styles().get_literal());
    let mut list = String::new();
    for (job, commands) in GROUPS {
        let _ = writeln!(list, "{heading}{job}:{heading:#}");
        for (name, everyday) in *commands {
            cli = cli.mut_subcommand(name, |command| everyday_first(command, everyday));
            let about = cli.find_subcommand(name).and_then(Command::get_about).cloned().unwrap_or_default();
            let _ = writeln!(list, "  {literal}{name:<17}{literal:#} {about}");
        }
        list.push('\n');
    }
    cli.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}`hafleet COMMAND --help` has a command's flags and examples.{{after-help}}"
    ))
}

fn everyday_first(command: Command, everyday: &str) -> Command {
    let command = command.mut_args(|arg| match arg.get_long() {
        _ if arg.is_positional() => arg.help_heading(None),
        Some(long) if !everyday.split(' ').any(|it| it == long) => match arg.get_help_heading() {
            Some(_) => arg,
            None => arg.help_heading("More options"),
        },
        _ => arg.help_heading(None),
    });
    command.mut_subcommands(|inner| everyday_first(inner, everyday))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group_and_has_its_everyday_flags() {
        let cli = command();
        let listed = Vec::from_iter(GROUPS.iter().flat_map(|(_, commands)| *commands));
        assert_eq!(listed.len(), cli.get_subcommands().count());
        for command in cli.get_subcommands() {
            let (_, everyday) = listed.iter().find(|(name, _)| *name == command.get_name()).unwrap();
            let all = command.get_subcommands().chain([command]).flat_map(Command::get_arguments);
            let flags = Vec::from_iter(all.filter_map(|it| it.get_long()));
            assert!(everyday.split_whitespace().all(|it| flags.contains(&it)), "{command}");
        }
    }
}
