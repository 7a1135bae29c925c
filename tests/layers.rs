//! No module imports one above it.

use std::{fs, path::Path};

use regex::Regex;

/// From the bottom up. A module may import its own row, and the rows before it.
const LAYERS: &[&[&str]] = &[
    &["model", "change", "decide", "plan"],
    &["program"],
    &[
        "events",
        "haproxy",
        "http",
        "inventory",
        "journal",
        "latest",
        "node",
        "private",
        "runbook",
        "transport",
    ],
    &["engine"],
    &["outreach", "view"],
    &["cli", "lab"],
    &["lib", "main", "sim", "testing"],
];
const PURE_LAYERS: usize = 2;

fn layer_of(module: &str) -> usize {
    let layer = LAYERS.iter().position(|row| row.contains(&module));
    layer.unwrap_or_else(|| panic!("give the module {module} its place in LAYERS"))
}

/// The first name of every path that begins with `crate::`, inside braces too.
fn imports(code: &str) -> Vec<&str> {
    fn first_name(path: &str) -> &str {
        path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    }
    let mut found = Vec::new();
    for path in code.split("crate::").skip(1) {
        let mut depth = 0;
        found.push(first_name(path));
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => found.push(first_name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    found.retain(|name| !name.is_empty());
    found
}

/// What the files at `path` do that `module` may not. Their unit tests may import anything.
fn breaches(module: &str, path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| breaches(module, &entry.unwrap().path())).collect();
    }
    if path.ends_with("tests.rs") || path.extension().is_none_or(|it| it != "rs") {
        return Vec::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut found = imports(code);
    found.retain(|imported| layer_of(imported) > layer_of(module));
    if layer_of(module) < PURE_LAYERS {
        let impure = Regex::new(r"tokio::|\basync fn|\b(fs|env|process)::|(Instant|Timestamp)::now").unwrap();
        found.extend(impure.find_iter(code).map(|it| it.as_str()));
    }
    found.iter().map(|what| format!("{} uses {what}", path.display())).collect()
}

#[test]
fn no_module_imports_one_above_it_and_the_pure_ones_do_no_io() {
    let modules = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap();
    let paths = modules.map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| breaches(path.file_stem().unwrap().to_str().unwrap(), &path));
    assert_eq!(Vec::from_iter(found), [""; 0]);
}

#[test]
fn imports_are_found_however_they_are_grouped() {
    let code = "use crate::{\n a::{b, c},\n d,\n};\nuse crate::e::{f, g};\nlet x = crate::h::i(j, k);";
    assert_eq!(imports(code), ["a", "d", "e", "h"]);
}
