//! The docs show only commands that parse, inventories that load and links that lead somewhere.

use std::{fs, path::PathBuf};

use clap::{CommandFactory, Parser};
use hafleet::unstable::{Cli, Inventory};
use regex::Regex;

use crate::support::*;

fn files(folder: &str, extension: &str) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(in_the_project(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|it| it == extension))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    ["", "docs", "docs/guides", "docs/reference"].into_iter().flat_map(|folder| files(folder, "md"))
}

fn blocks(language: &str) -> Vec<(PathBuf, String)> {
    let of_page = |(path, page): (PathBuf, String)| {
        Vec::from_iter(
            page.split(&format!("```{language}\n"))
                .skip(1)
                .map(|rest| (path.clone(), rest.split("```").next().unwrap().to_owned())),
        )
    };
    pages().flat_map(of_page).collect()
}

/// Parses each hafleet command in `text`, and returns how many there were.
fn parse_commands(text: &str) -> usize {
    let text = text.replace("\\\n", " ");
    let lines: Vec<_> = text.lines().filter(|line| line.contains("hafleet ")).map(words).collect();
    let commands = lines.iter().flat_map(|line| line.split(|word| ["|", "&&", ">"].contains(&word.as_str())));
    let parse = |command: &[String]| match Cli::try_parse_from(command) {
        Err(error) if error.use_stderr() => panic!("{command:?}: {error}"),
        _ => 1,
    };
    commands.filter(|command| command.first().is_some_and(|word| word == "hafleet")).map(parse).sum()
}

#[test]
fn every_inventory_that_is_shown_or_shipped_loads() {
    let all =
        files("inventory", "toml").into_iter().chain(files("packaging/hooks", "toml")).chain(blocks("toml"));
    let all = Vec::from_iter(all.filter(|(_, text)| !text.contains("[[steps]]")));
    assert!(all.len() > 5);
    for (path, text) in all {
        let tail = if text.contains("[[nodes]]") { "" } else { "\n[[nodes]]\nname = \"x\"\nzone = \"x\"\n" };
        let inventory = Inventory::parse(&path, &format!("{text}{tail}")).unwrap();
        assert!(!path.ends_with("example-77.toml") || inventory.nodes.len() == 77);
    }
}

#[test]
fn the_runbook_in_the_docs_is_planned() {
    let rig = Rig::direct(3);
    let (_, text) = blocks("toml").into_iter().find(|(path, _)| path.ends_with("guides/runbook.md")).unwrap();
    fs::write(rig.folder.join("r.toml"), text).unwrap();
    rig.script("rebuild-cluster", "");
    rig.ok("plan r.toml --set zone=b");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    let anchor = |heading: &str| {
        let kept =
            heading.to_lowercase().replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "");
        kept.trim().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (path, page) in pages() {
        for found in link.captures_iter(&page) {
            let target = if found[1].is_empty() { path.clone() } else { path.with_file_name(&found[1]) };
            let has = |wanted: regex::Match| {
                let text = fs::read_to_string(&target).unwrap_or_default();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted.as_str())
            };
            if !target.exists() || !found.get(2).is_none_or(has) {
                broken.push(format!("{}: {}", path.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn every_command_in_the_docs_and_the_unit_parses() {
    assert!(blocks("sh").iter().map(|(_, block)| parse_commands(block)).sum::<usize>() > 25);
    let unit = include_str!("../../packaging/hafleet-watch@.service")
        .split("ExecStart=/usr/bin/")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    assert_eq!(parse_commands(&unit.replace("${HAFLEET_METRICS}", "127.0.0.1:9877")), 1);
    let drill = include_str!("../../packaging/hafleet-drill@.service");
    let after = |mark: &str| drill.split(mark).nth(1).unwrap().lines().next().unwrap();
    assert_eq!(
        parse_commands(&after("ExecStart=/usr/bin/").replace("$HAFLEET_DRILL", after("HAFLEET_DRILL="))),
        1
    );
}

#[test]
fn every_help_has_an_example_that_parses() {
    let cli = Cli::command();
    for command in cli.get_subcommands().chain([&cli]) {
        assert!(parse_commands(&command.get_after_help().unwrap().to_string()) > 0, "{command}");
    }
}

#[test]
fn the_reference_and_the_schemas_are_what_the_code_writes() {
    let home = tempfile::tempdir().unwrap();
    Running::start(isolated(HAFLEET, home.path()).args(["manuals", "."])).finish().exits(0);
    let written = |file: &str| fs::read_to_string(home.path().join(file)).unwrap();
    for file in ["hafleet.1", "hafleet-restore.1", "hafleet.bash", "_hafleet", "hafleet.fish"] {
        assert!(written(file).contains("restore"), "{file}");
    }
    for path in [
        "docs/reference/commands.md",
        "docs/reference/keys.md",
        "schemas/inventory.json",
        "schemas/runbook.json",
    ] {
        let (kept, file) =
            (fs::read_to_string(in_the_project(path)).unwrap(), path.rsplit('/').next().unwrap());
        assert!(written(file) == kept, "{path} is out of date: run `make reference`");
    }
}
