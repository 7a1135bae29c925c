//! Small helpers for text that people read.

use std::{borrow::Cow, fmt::Display, sync::LazyLock, time::Duration};

use jiff::Timestamp;
use regex::Regex;

use super::Period;

/// One line that is safe on a terminal: no control characters, no direction overrides.
pub fn clean(text: &str) -> String {
    let safe = |c: char| match c {
        '\n' | '\t' | '\r' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '\u{fffd}',
        c if c.is_control() => '\u{fffd}',
        c => c,
    };
    without_passwords(text.chars().map(safe).collect())
}

/// With `***` for the password of each URL. One that is only a shell's variable stays.
pub fn without_passwords(text: String) -> String {
    static PASSWORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(://[^\s/:"\\]*:)[^\s/"$][^\s/"]*@"#).expect("it is valid"));
    match text.contains("://").then(|| PASSWORD.replace_all(&text, "$1***@")) {
        Some(Cow::Owned(hidden)) => hidden,
        _ => text,
    }
}

pub fn join(items: impl IntoIterator<Item = impl Display>, between: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(between)
}

/// The first `most` items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = join(items.by_ref().take(most), ", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Whole seconds, or milliseconds below ten seconds.
pub fn about(length: Duration) -> String {
    match length.as_millis() {
        millis @ 1..1000 => format!("{millis}ms"),
        1000..10_000 => format!("{:.1}s", length.as_secs_f64()).replace(".0", ""),
        _ => Period::secs(length.as_secs()).to_string(),
    }
}

/// The time from `earlier` to `later`; zero if the clock went backwards.
pub fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

pub fn utc(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Up to `most` of `names`, the most like `typed` first.
pub fn nearest<T: AsRef<str>>(typed: &str, names: impl IntoIterator<Item = T>, most: usize) -> Vec<(f64, T)> {
    let typed = typed.to_lowercase();
    let score = |name: T| (strsim::jaro_winkler(&typed, &name.as_ref().to_lowercase()), name);
    let mut scored: Vec<_> = names.into_iter().map(score).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.truncate(most);
    scored
}

/// A clause to end an error with, or nothing if no name is close.
pub fn did_you_mean(typed: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    match nearest(typed, names, 1).first() {
        Some((score, name)) if *score > 0.75 => format!("; did you mean `{}`?", name.as_ref()),
        _ => String::new(),
    }
}

/// `text` without a byte order mark.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// An error with the errors behind it, which often hold the real cause.
pub fn causes(error: &dyn std::error::Error) -> String {
    join(std::iter::successors(Some(error), |error| error.source()), ": ")
}

/// A clause that gives an operator's reason, if there is one.
pub fn because(reason: &str) -> String {
    if reason.is_empty() { String::new() } else { without_passwords(format!(", for {reason:?}")) }
}

/// In hexadecimal, as `sha256sum` prints it.
pub fn sha256(text: &str) -> String {
    <sha2::Sha256 as sha2::Digest>::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}
