//! Host ranges: `lb-[01-03,07]` to names, and names back to ranges.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Invalid, text};

pub const MOST_NODES: usize = 100_000;

/// A run of numbers, padded with zeros to `width`.
#[derive(Clone, Copy)]
struct Span {
    first: u64,
    last: u64,
    width: usize,
}

fn span(item: &str) -> Option<Span> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    let (first, last) = (first.trim(), last.trim());
    let number = |digits: &str| digits.bytes().all(|b| b.is_ascii_digit()).then(|| digits.parse().ok())?;
    let span = Span { first: number(first)?, last: number(last)?, width: first.len() };
    (span.first <= span.last && span.width <= 20).then_some(span)
}

/// The names in a comma-separated list of ranges. The size is checked before any is built.
pub fn expand(list: &str) -> Result<Vec<String>, Invalid> {
    let mut names = Vec::new();
    let mut inside = false;
    let between_items = |c: char| {
        inside = (inside || c == '[') && c != ']';
        c == ',' && !inside
    };
    for item in list.split(between_items) {
        names.extend(expand_one(item.trim(), MOST_NODES - names.len())?);
    }
    Ok(names)
}

fn expand_one(pattern: &str, room: usize) -> Result<Vec<String>, Invalid> {
    let invalid = |why: &str| Invalid(format!("the range {pattern:?} {why}"));
    if pattern.len() > 65_536 || pattern.matches('[').count() > 8 {
        return Err(Invalid("a range has at most 8 brackets and 65536 characters".into()));
    }
    let mut parts = Vec::new();
    let mut size: u64 = 1;
    let mut rest = pattern;
    while let Some((literal, tail)) = rest.split_once('[') {
        let (body, tail) = tail.split_once(']').ok_or_else(|| invalid("has a `[` with no `]`"))?;
        let spans: Vec<Span> = (body.split(',').map(span).collect::<Option<_>>())
            .ok_or_else(|| invalid("must hold rising numbers, as in [01-13] or [1,3,5-7]"))?;
        let lengths = spans.iter().map(|span| (span.last - span.first).saturating_add(1));
        size = size.saturating_mul(lengths.fold(0, u64::saturating_add));
        parts.push((literal, spans));
        rest = tail;
    }
    if size > room as u64 {
        return Err(invalid(&format!("goes past the limit of {MOST_NODES} nodes")));
    }
    if parts.iter().map(|(literal, _)| literal.len()).sum::<usize>() + rest.len() > 253 {
        return Err(Invalid("a node name has at most 253 characters".into()));
    }
    let mut names = vec![String::new()];
    for (literal, spans) in parts {
        let numbers = || spans.iter().flat_map(|span| (span.first..=span.last).map(|n| (n, span.width)));
        let longer = |name: &String| {
            numbers().map(|(n, width)| format!("{name}{literal}{n:0width$}")).collect::<Vec<_>>()
        };
        names = names.iter().flat_map(longer).collect();
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// The ways to see `name` as prefix, digits and suffix.
fn numbers_in(name: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    let digit = |at: usize| name.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
    let starts = (0..name.len()).filter(move |&at| digit(at) && (at == 0 || !digit(at - 1)));
    starts.filter_map(move |start| {
        let end = (start..).find(|&at| !digit(at))?;
        (end - start <= 18).then(|| (&name[..start], &name[start..end], &name[end..]))
    })
}

/// `names` as a short list of ranges that [`expand`] reads back.
pub fn fold<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names: Vec<T> = names.into_iter().collect();
    let names: BTreeSet<&str> = names.iter().map(AsRef::as_ref).collect();
    let mut family_size = BTreeMap::<_, usize>::new();
    for (prefix, _, suffix) in names.iter().flat_map(|name| numbers_in(name)) {
        *family_size.entry((prefix, suffix)).or_default() += 1;
    }
    let mut families = BTreeMap::<_, Vec<&str>>::new();
    for name in names {
        let best = numbers_in(name).max_by_key(|(prefix, _, suffix)| family_size[&(*prefix, *suffix)]);
        let (prefix, digits, suffix) = best.unwrap_or((name, "", ""));
        families.entry((prefix, suffix, digits.is_empty())).or_default().push(digits);
    }
    let folded = families.into_iter().map(|((prefix, suffix, _), mut numbers)| {
        if let [only] = numbers[..] {
            return format!("{prefix}{only}{suffix}");
        }
        numbers.sort_by_key(|digits| (digits.len(), *digits));
        let follows =
            |a: &&str, b: &&str| a.parse::<u64>().is_ok_and(|n| format!("{:01$}", n + 1, a.len()) == **b);
        let runs = numbers.chunk_by(follows).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run.concat(),
        });
        format!("{prefix}[{}]{suffix}", text::join(runs, ","))
    });
    text::join(folded, ",")
}

/// Each distinct text, after the folded names of the nodes that it is said of.
pub fn by_text<N: AsRef<str>, T: Ord>(said: impl IntoIterator<Item = (N, T)>) -> Vec<(String, T)> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (node, text) in said {
        nodes.entry(text).or_default().push(node);
    }
    nodes.into_iter().map(|(text, nodes)| (fold(nodes), text)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_keep_their_padding_and_multiply() {
        assert_eq!(expand("a[08-10]").unwrap(), ["a08", "a09", "a10"]);
        assert_eq!(expand("r[1,3]n[9-10], x").unwrap(), ["r1n9", "r1n10", "r3n9", "r3n10", "x"]);
    }

    #[test]
    fn folding_picks_the_number_that_varies() {
        let names = ["lb-01.us-east1", "lb-02.us-east1", "lb-04.us-east1", "solo"];
        assert_eq!(fold(names), "lb-[01-02,04].us-east1,solo");
    }

    #[test]
    fn oversized_and_broken_ranges_are_refused() {
        for bad in
            ["a[0-100000]", "a[0-999][0-999]", "a[0-18446744073709551615]", "a[3-1]", "a[1", "a[]", "a[+1]"]
        {
            assert!(expand(bad).is_err(), "{bad}");
        }
        assert_eq!(expand("a[1-100000]").unwrap().len(), MOST_NODES);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn folding_then_expanding_gives_the_same_names(
            names in prop::collection::btree_set("[ab]{1,2}-?[019]{0,3}(x[12])?", 1..40)
        ) {
            let mut back = expand(&fold(&names)).unwrap();
            back.sort();
            prop_assert_eq!(back, Vec::from_iter(names));
        }

        #[test]
        fn no_text_makes_expansion_panic(text in "[a0-9,\\[\\]é -]{0,14}") {
            prop_assert!(expand(&text).map_or(true, |names| names.len() <= MOST_NODES));
        }
    }
}
