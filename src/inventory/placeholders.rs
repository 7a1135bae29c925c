//! `{name}` and `{host}` in a value that serves many nodes.

use crate::model::{Invalid, text};

const KNOWN: [&str; 2] = ["{name}", "{host}"];

/// Names hold no braces, so one filling cannot feed the other.
pub fn fill(template: &str, name: &str, host: &str) -> String {
    template.replace(KNOWN[0], name).replace(KNOWN[1], host)
}

/// Refuses a word in braces that is neither. Those of a shell, `${word}`, and of Go, `{{word}}`, pass.
pub fn check(template: &str) -> Result<(), Invalid> {
    for (at, _) in template.match_indices('{').filter(|(at, _)| !template[..*at].ends_with(['$', '{'])) {
        let Some((word, _)) = template[at + 1..].split_once('}') else { continue };
        let typed = format!("{{{word}}}");
        let is_word = !word.trim().is_empty() && word.trim().chars().all(|c| c.is_ascii_alphabetic());
        if is_word && !KNOWN.contains(&typed.as_str()) {
            let hint = text::did_you_mean(&typed, KNOWN);
            return Err(Invalid(format!("{typed} is neither {{name}} nor {{host}}{hint}")));
        }
    }
    Ok(())
}
