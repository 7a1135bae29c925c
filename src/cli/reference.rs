//! The reference of commands and keys, and the schemas for editors, from the types that read them.

use std::{collections::BTreeMap, fmt::Write};

use clap::{Arg, Command};
use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;

use super::args::{self, GROUPS};
use crate::{inventory, model::text, runbook};

const GENERATED: &str = "<!-- `make reference` writes this page from the code. -->";
/// A flag that so many commands have is described once.
const SHARED_BY: usize = 5;

pub fn files() -> [(&'static str, String); 4] {
    let (inventory, runbook) = (schema::<inventory::Keys>(), schema::<runbook::Keys>());
    let keys = format!(
        "# Keys\n\n{GENERATED}\n\nAn unknown key is an error. A time is written as `90s`, `5m` or `1h30m`. The path of a file on this \
         machine is relative to the inventory.\n[schemas/](../../schemas) has the same keys as JSON Schemas, for editors.\n\n\
         ## Inventory\n{}\n## Runbook\n{}",
        sections(&inventory),
        sections(&runbook)
    );
    [
        ("commands.md", commands()),
        ("keys.md", keys),
        ("inventory.json", format!("{inventory:#}\n")),
        ("runbook.json", format!("{runbook:#}\n")),
    ]
}

fn schema<T: JsonSchema>() -> Value {
    // TOML has no null.
    let without_null = |schema: &mut Schema| {
        for key in ["type", "enum"] {
            if let Some(Value::Array(all)) = schema.get_mut(key) {
                all.retain(|it| !it.is_null() && it != "null");
            }
        }
        if let Some([only]) = schema.get("type").and_then(Value::as_array).cloned().as_deref() {
            schema.insert("type".into(), only.clone());
        }
        schema.get("default").is_some_and(Value::is_null).then(|| schema.remove("default"));
    };
    let settings = SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
    settings
        .with_transform(RecursiveTransform(without_null))
        .into_generator()
        .into_root_schema_for::<T>()
        .into()
}

fn cell(text: impl ToString) -> String {
    text.to_string().replace('|', "\\|").replace('\n', " ")
}

fn keys_of(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table["properties"].as_object().into_iter().flatten()
}

/// The keys at the top, and then each table's.
fn sections(root: &Value) -> String {
    let is_a_table = |key: &Value| key["type"] == "object" || key["items"]["type"] == "object";
    let mut out = key_table(root, |key| !is_a_table(key));
    let mut tables = Vec::from_iter(keys_of(root).filter(|(_, key)| is_a_table(key)));
    tables.sort_by_key(|(name, _)| (*name != "nodes", *name != "defaults"));
    for (name, key) in tables {
        let (header, table) = match &key["items"] {
            Value::Null => (format!("[{name}]"), key),
            item => (format!("[[{name}]]"), item),
        };
        let _ =
            writeln!(out, "\n### `{header}`\n\n{}", cell(key["description"].as_str().unwrap_or_default()));
        out.extend(
            (name != "defaults" && keys_of(table).next().is_some()).then(|| key_table(table, |_| true)),
        );
    }
    out
}

fn key_table(table: &Value, wanted: impl Fn(&Value) -> bool) -> String {
    let mut out = String::from("\n| Key | Default | Meaning |\n|---|---|---|\n");
    for (name, key) in keys_of(table).filter(|(_, key)| wanted(key)) {
        let description = key["description"].as_str().unwrap_or_default();
        let (meaning, default) = match description.split_once(" Default: ") {
            Some((meaning, default)) => (meaning, default.trim_end_matches('.').into()),
            None if table["required"].as_array().is_some_and(|all| all.contains(&name[..].into())) => {
                (description, "required".into())
            }
            None => (description, key.get("default").map(|it| format!("`{it}`")).unwrap_or_default()),
        };
        let words = key["enum"]
            .as_array()
            .map(|all| text::join(all.iter().filter_map(Value::as_str).map(|it| format!("`{it}`")), ", "));
        let words = words.map(|words| format!(" One of {words}.")).unwrap_or_default();
        let _ = writeln!(out, "| `{name}` | {} | {}{words} |", cell(default), cell(meaning));
    }
    out
}

fn flag_name(arg: &Arg) -> String {
    let value = arg
        .get_value_names()
        .and_then(|it| it.first())
        .map_or(arg.get_id().as_str().to_uppercase(), ToString::to_string);
    let names = arg
        .get_short()
        .map(|it| format!("-{it}"))
        .into_iter()
        .chain(arg.get_long().map(|it| format!("--{it}")));
    let value = if arg.get_action().takes_values() { value } else { String::new() };
    format!("`{}`", format!("{} {value}", text::join(names, ", ")).trim())
}

fn flag_row(arg: &Arg) -> String {
    let defaults = arg.get_default_values().iter().map(|it| it.to_string_lossy()).filter(|it| !it.is_empty());
    let defaults = String::from_iter(defaults.map(|it| format!(" [default: {it}]")));
    let variable =
        arg.get_env().map(|it| format!(" [variable: {}]", it.to_string_lossy())).unwrap_or_default();
    let help = cell(arg.get_help().cloned().unwrap_or_default());
    format!("| {} | {help}{defaults}{variable} |\n", flag_name(arg))
}

fn flag_table(rows: impl IntoIterator<Item = String>) -> String {
    let rows = String::from_iter(rows);
    if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n|---|---|\n{rows}") }
}

fn shown(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !arg.is_hide_set())
}

fn commands() -> String {
    let cli = args::command();
    let mut users = BTreeMap::<_, usize>::new();
    let flags = cli.get_subcommands().flat_map(shown).filter(|arg| !arg.is_positional());
    flags.for_each(|arg| *users.entry(flag_row(arg)).or_default() += 1);
    users.retain(|_, count| *count >= SHARED_BY);
    let mut out = format!(
        "# Commands\n\n{GENERATED}\n\n[Usage](usage.md) explains how to choose nodes and rows, and the exit codes.\n\n\
         ## Flags of every command\n{}\n## Shared flags\n\nEach command below says which of these it takes.\n{}",
        flag_table(shown(&cli).map(flag_row)),
        flag_table(users.keys().cloned())
    );
    let arguments = |command: &Command| {
        let (shared, own): (Vec<_>, Vec<_>) =
            shown(command).partition(|arg| users.contains_key(&flag_row(arg)));
        let shared =
            text::join(shared.iter().filter_map(|arg| Some(format!("`--{}`", arg.get_long()?))), " ");
        let shared = if shared.is_empty() { shared } else { format!("\nShared flags: {shared}\n") };
        let about = command.get_about().cloned().unwrap_or_default();
        format!("\n{about}.\n{}{shared}", flag_table(own.into_iter().map(flag_row)))
    };
    for (job, commands) in GROUPS {
        let _ = writeln!(out, "\n## {job}");
        for command in commands.iter().filter_map(|(name, _)| cli.find_subcommand(name)) {
            let aliases = String::from_iter(command.get_visible_aliases().map(|it| format!(" (or {it})")));
            let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let (remark, examples) = after.split_once("Examples:").unwrap_or_default();
            let examples = examples.replace("\n  ", "\n");
            let _ = write!(
                out,
                "\n### {command}{aliases}\n{}\n{remark}```sh{examples}\n```\n",
                arguments(command)
            );
            for inner in command.get_subcommands() {
                let _ = write!(out, "\n#### {command} {inner}\n{}", arguments(inner));
            }
        }
    }
    out
}
