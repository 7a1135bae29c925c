//! Hints for words that people mean, where the nearest spelling would mislead.

use std::ffi::OsString;

use clap::{
    Error,
    error::{ContextKind, ContextValue, ErrorKind},
};

pub fn with_better_hint(mut error: Error, arguments: &[OsString]) -> Error {
    let given = |word: &str| arguments.iter().any(|argument| argument == word);
    let (typed, suggested) = match error.kind() {
        ErrorKind::InvalidSubcommand => (ContextKind::InvalidSubcommand, ContextKind::SuggestedSubcommand),
        ErrorKind::UnknownArgument => (ContextKind::InvalidArg, ContextKind::SuggestedArg),
        _ => return error,
    };
    let meant = match error.get(typed).map(ToString::to_string).unwrap_or_default().as_str() {
        "undo" | "rollback" | "revert" => "restore",
        "redo" => "reapply",
        "down" | "disable" | "depool" => "maint",
        "enable" | "undrain" | "repool" => "ready",
        "continue" => "resume",
        "check" => "verify",
        "--wait" if given("maint") => "--drain",
        "--drain" if given("drain") || given("shutdown") => "--wait",
        _ => return error,
    };
    error.insert(suggested, ContextValue::String(meant.into()));
    error.remove(ContextKind::Suggested);
    error.remove(ContextKind::Usage);
    error
}
