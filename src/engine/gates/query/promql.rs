//! Turns a query into queries that give 1 for a series that passes and 0 for one that fails.
//!
//! In PromQL `err < 0.01` is a filter: it drops the series that fail and keeps the values of the
//! rest. A gate needs each series' verdict, so such a comparison is asked with `bool`. Only the
//! outermost operators are looked at and all other text is sent as typed, so functions and
//! dialects that a full parser would not know still work.

use std::{collections::BTreeSet, ops::Range, sync::LazyLock};

use regex::Regex;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`|#.*|[\w:.]+|[<>=!]=|\S"#).expect("it is valid")
});

/// The queries that say what `query` means, if it does not say so itself.
pub fn claims(query: &str) -> Option<Vec<String>> {
    let uncommented =
        |token: &regex::Captures| if token[0].starts_with('#') { "" } else { &token[0] }.to_owned();
    let plain = TOKEN.replace_all(query, uncommented);
    let Reading { verdict, also, .. } = read(&plain);
    let same = verdict.split_whitespace().collect::<String>() == plain.split_whitespace().collect::<String>();
    (!same || !also.is_empty()).then(|| [vec![verdict], also].concat())
}

/// The selectors whose latest samples the query reads.
pub fn selectors(query: &str) -> BTreeSet<&str> {
    const OPERATORS: [&str; 8] = ["and", "or", "unless", "bool", "atan2", "offset", "inf", "nan"];
    const BEFORE_LABELS: [&str; 6] = ["by", "without", "on", "ignoring", "group_left", "group_right"];
    let tokens = Vec::from_iter(TOKEN.find_iter(query).filter(|token| !token.as_str().starts_with('#')));
    let word = |at: usize| tokens.get(at).map_or("", regex::Match::as_str);
    let is = |at: usize, words: &[&str]| words.iter().any(|it| word(at).eq_ignore_ascii_case(it));
    // What follows the bracket that opens at `at`, if one does.
    let past = |at: usize, [open, close]: [&str; 2]| {
        if word(at) == open {
            (at..tokens.len()).find(|at| word(*at) == close).map_or(tokens.len(), |at| at + 1)
        } else {
            at
        }
    };
    let (mut found, mut at) = (BTreeSet::new(), 0);
    while at < tokens.len() {
        let is_name = word(at).starts_with(|c: char| c.is_alphabetic() || "_:".contains(c))
            && !is(at, &OPERATORS)
            && !is(at + 1, &["(", "by", "without"]);
        at = if is(at, &BEFORE_LABELS) {
            past(at + 1, ["(", ")"])
        } else if is_name || word(at) == "{" {
            let end = past(at + usize::from(is_name), ["{", "}"]);
            let is_of_the_past = is(past(end, ["[", "]"]), &["offset", "@"]);
            found.extend((!is_of_the_past).then(|| &query[tokens[at].start()..tokens[end - 1].end()]));
            end
        } else {
            past(at, ["[", "]"]).max(at + 1)
        };
    }
    found
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Values,
    /// A comparison with `bool`.
    Verdicts,
    /// A comparison without.
    Filter,
}

struct Reading {
    /// The expression, giving 0 for the series that it would have dropped as failing.
    verdict: String,
    /// Only the series that pass.
    passing: String,
    /// Comparisons in it whose verdicts do not reach its result.
    also: Vec<String>,
    kind: Kind,
}

impl Reading {
    fn new(verdict: String, kind: Kind) -> Self {
        Self { passing: format!("({verdict}) != 0"), verdict, also: Vec::new(), kind }
    }
}

/// The tokens outside all brackets. A bracket and what it holds count as one.
fn outer_tokens(expression: &str) -> Vec<Range<usize>> {
    let (mut tokens, mut depth) = (Vec::<Range<usize>>::new(), 0_usize);
    for token in TOKEN.find_iter(expression) {
        match tokens.last_mut().filter(|_| depth > 0) {
            Some(group) => group.end = token.end(),
            None => tokens.push(token.range()),
        }
        match token.as_str() {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    tokens
}

fn read(expression: &str) -> Reading {
    let expression = expression.trim();
    let as_typed = |kind| Reading::new(expression.into(), kind);
    let tokens = outer_tokens(expression);
    let word = |at: usize| tokens.get(at).map_or("", |token| &expression[token.clone()]);
    let is = |at: usize, words: &[&str]| words.iter().any(|it| word(at).eq_ignore_ascii_case(it));
    // The loosest operators first, and of equals the last: they group to the left.
    let levels: [&[&str]; 3] = [&["or"], &["and", "unless"], &["==", "!=", "<", "<=", ">", ">="]];
    let operator =
        levels.iter().find_map(|level| (1..tokens.len().saturating_sub(1)).rfind(|at| is(*at, level)));
    let Some(at) = operator else {
        let inside = word(0).strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        // Parentheses, alone or before a subquery's range.
        let Some(inside) = inside.filter(|_| tokens.len() == 1 || word(1).starts_with('[')) else {
            return as_typed(Kind::Values);
        };
        let Reading { verdict, also, kind, .. } = read(inside);
        let wrap = |inner: String| format!("({inner}){}", &expression[tokens[0].end..]);
        return Reading { also: also.into_iter().map(wrap).collect(), ..Reading::new(wrap(verdict), kind) };
    };
    let left = read(&expression[..tokens[at].start]);
    if is(at, levels[2]) {
        if is(at + 1, &["bool"]) {
            return as_typed(Kind::Verdicts);
        }
        let (head, tail) = expression.split_at(tokens[at].end);
        // In `x > 1 < 5` the first comparison has dropped its failures before the second looks.
        let also =
            if left.kind == Kind::Filter { [vec![left.verdict], left.also].concat() } else { Vec::new() };
        return Reading { also, ..Reading::new(format!("{head} bool {}", tail.trim()), Kind::Filter) };
    }
    let last = if is(at + 1, &["on", "ignoring"]) && word(at + 2).starts_with('(') { at + 2 } else { at };
    let (operator, typed_right) =
        (&expression[tokens[at].start..tokens[last].end], expression[tokens[last].end..].trim());
    let right = read(typed_right);
    let (a, b) = (&left.verdict, &right.verdict);
    if is(at, &["or"]) {
        let kind = if left.kind == Kind::Values { right.kind } else { left.kind };
        let also = [&left.also[..], &right.also].concat();
        // In `x < 1 or vector(1)` the right side stands in for missing series, never for failing ones.
        if left.kind != Kind::Filter || right.kind == Kind::Values {
            return Reading { also, ..Reading::new(format!("{a} {operator} {b}"), kind) };
        }
        // A series passes by either side, and shows its 0 if the other side lacks it.
        let verdict = format!("{} {operator} {b} or {a}", left.passing);
        return Reading {
            verdict,
            passing: format!("{} {operator} {}", left.passing, right.passing),
            also,
            kind,
        };
    }
    let selects = right.kind == Kind::Values || (left.kind, right.kind) == (Kind::Verdicts, Kind::Filter);
    if is(at, &["unless"]) || selects {
        return Reading {
            also: left.also,
            ..Reading::new(format!("{a} {operator} {typed_right}"), left.kind)
        };
    }
    // `and` keeps the left side's values, so the right side is judged by itself.
    let also = [left.also, vec![format!("({b}) {operator} ({a})")], right.also].concat();
    Reading { also, ..Reading::new(format!("{a} {operator} {b}"), left.kind) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_are_told_from_functions_labels_and_the_past() {
        let query = r#"sum by (job) (rate(a:b{c="}"}[5m])) / on (job) group_left {__name__="d"} < 2 * e offset 1d or max(f) without (g) > 1e3"#;
        assert_eq!(Vec::from_iter(selectors(query)), [r#"a:b{c="}"}"#, "f", r#"{__name__="d"}"#]);
    }

    #[test]
    fn a_long_chain_of_alternatives_stays_short_enough_to_send() {
        let asked = claims(&["x < 1"; 16].join(" or ")).unwrap();
        assert!(asked[0].len() < 4096, "{} bytes", asked[0].len());
    }
}
