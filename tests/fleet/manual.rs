//! The docs show only commands that parse and inventories that load.

use std::{collections::BTreeSet, fs, path::PathBuf};

use clap::{CommandFactory, Parser};
use hafleet::unstable::{Cli, Inventory};

use crate::support::*;

fn files(folder: &str, extension: &str) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|it| it == extension))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn blocks(language: &str) -> Vec<(PathBuf, String)> {
    let of_page = |(path, page): (PathBuf, String)| {
        Vec::from_iter(
            page.split(&format!("```{language}\n"))
                .skip(1)
                .map(|rest| (path.clone(), rest.split("```").next().unwrap().to_owned())),
        )
    };
    files("docs", "md").into_iter().chain(files("", "md")).flat_map(of_page).collect()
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
    let all = files("inventory", "toml").into_iter().chain(blocks("toml"));
    let all = Vec::from_iter(all.filter(|(_, text)| !text.contains("[[steps]]")));
    assert!(all.len() > 5);
    for (path, text) in all {
        let mut top = text.lines().take_while(|line| !line.starts_with('['));
        let head = if top.any(|line| line.starts_with("name")) { "" } else { "name = \"x\"\n" };
        let tail = if text.contains("[[nodes]]") { "" } else { "\n[[nodes]]\nname = \"x\"\nzone = \"x\"\n" };
        let inventory = Inventory::parse(&path, &format!("{head}{text}{tail}")).unwrap();
        assert!(!path.ends_with("example-77.toml") || inventory.nodes.len() == 77);
    }
}

#[test]
fn the_runbook_in_the_docs_is_planned() {
    let rig = Rig::direct(3);
    let (_, text) = blocks("toml").into_iter().find(|(_, text)| text.contains("[[steps]]")).unwrap();
    fs::write(rig.folder.join("r.toml"), text).unwrap();
    rig.script("rebuild-cluster", "");
    rig.ok("plan r.toml --set zone=b");
}

/// The keys that hafleet takes in a table are those that it lists when it meets another.
#[test]
fn the_schemas_have_the_keys_that_hafleet_takes() {
    let home = tempfile::tempdir().unwrap();
    for (schema, command) in [("inventory.json", "nodes -i f.toml"), ("runbook.json", "plan f.toml")] {
        let (_, text) =
            files("schemas", "json").into_iter().find(|(path, _)| path.ends_with(schema)).unwrap();
        let root: serde_json::Value = serde_json::from_str(&text).unwrap();
        let sections = root["properties"].as_object().unwrap().iter().map(|(name, it)| match &it["items"] {
            _ if name == "defaults" => ("[defaults]".into(), &root["definitions"]["node"]),
            serde_json::Value::Null => (format!("[{name}]"), it),
            item => (format!("[[{name}]]"), item),
        });
        for (header, table) in sections.chain([(String::new(), &root)]) {
            let Some(keys) = table["properties"].as_object() else { continue };
            fs::write(home.path().join("f.toml"), format!("{header}\nqqq = 1\n")).unwrap();
            let said =
                Running::start(isolated(HAFLEET, home.path()).args(words(command))).finish().exits(2).all;
            let taken = BTreeSet::from_iter(said.split('`').skip(3).step_by(2));
            assert_eq!(taken, keys.keys().map(String::as_str).collect(), "{header} in {schema}");
        }
    }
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
fn every_help_has_an_example_that_parses_and_every_flag_is_in_the_manual() {
    let (cli, manual) = (Cli::command(), include_str!("../../docs/reference/usage.md"));
    for command in cli.get_subcommands().chain([&cli]) {
        assert!(parse_commands(&command.get_after_help().unwrap().to_string()) > 0, "{command}");
        assert!(manual.contains(command.get_name()), "{command}");
        for flag in command.get_arguments().filter_map(|argument| argument.get_long()) {
            assert!(manual.contains(&format!("--{flag}")), "--{flag}");
        }
    }
}

#[test]
fn man_pages_and_completions_are_written() {
    let home = tempfile::tempdir().unwrap();
    Running::start(isolated(HAFLEET, home.path()).args(["manuals", "out"])).finish().exits(0);
    for file in ["hafleet.1", "hafleet-restore.1", "hafleet.bash", "_hafleet", "hafleet.fish"] {
        assert!(
            fs::read_to_string(home.path().join("out").join(file)).unwrap().contains("restore"),
            "{file}"
        );
    }
}
