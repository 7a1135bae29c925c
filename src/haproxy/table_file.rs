//! A map's or an ACL's file, and the pins in it.
//!
//! A pin turns the key's own lines into comments where they stand, so the file itself says what to go back to. One
//! that config management has replaced has no such comment, and is left as it is.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{ChangeId, TableKind, Values};

/// The key and value of a line, as HAProxy reads it.
pub fn entry(kind: TableKind, line: &str) -> Option<(&str, &str)> {
    const BLANKS: [char; 2] = [' ', '\t'];
    let text = line.split('\r').next()?.trim_start_matches(BLANKS);
    let (key, value) = text.split_once(BLANKS).filter(|_| kind == TableKind::Map).unwrap_or((text, ""));
    (!line.starts_with('#') && !key.is_empty()).then_some((key, value.trim_matches(BLANKS)))
}

pub struct Rewritten {
    pub text: String,
    /// What the file has for each of the keys beneath the pins.
    pub beneath: BTreeMap<String, Values>,
}

/// With `change`'s pins as `keys` has them. A key with `None` gets no pin, and is only looked for.
pub fn rewrite(
    text: &str,
    kind: TableKind,
    change: &ChangeId,
    keys: &BTreeMap<String, Option<Values>>,
) -> Rewritten {
    let (was, holds) = (format!("# hafleet {change} was: "), format!("# hafleet {change} holds: "));
    let pin = |key: &str, value: &String| {
        // Only in the first column does a `#` begin a comment.
        let line = format!("{}{key} {value}", if key.starts_with('#') { " " } else { "" });
        format!("{holds}{0}\n{0}", line.trim_end())
    };
    let mut beneath = BTreeMap::from_iter(keys.keys().map(|key| (key.clone(), Values::new())));
    let mut out = Vec::new();
    for line in unpinned(text, kind, &was, &holds) {
        let Some((key, value, values)) =
            entry(kind, line).and_then(|(key, it)| Some((key, it, beneath.get_mut(key)?)))
        else {
            out.push(line.to_owned());
            continue;
        };
        values.push(value.into());
        out.push(if keys[key].is_some() { format!("{was}{line}") } else { line.into() });
        out.extend(keys[key].iter().flatten().next().filter(|_| values.len() == 1).map(|it| pin(key, it)));
    }
    let end = out.pop_if(|last| last.is_empty());
    let new = keys.iter().filter(|(key, _)| beneath[*key].is_empty());
    out.extend(new.filter_map(|(key, want)| Some(pin(key, want.as_ref()?.first()?))).chain(end));
    Rewritten { text: out.join("\n"), beneath }
}

/// Where somebody has edited a pinned line, theirs is the key's line from then on.
fn unpinned<'a>(text: &'a str, kind: TableKind, was: &str, holds: &str) -> Vec<&'a str> {
    let key_of = |line| entry(kind, line).map(|(key, _)| key);
    let (mut lines, mut kept, mut edited) = (text.split('\n').peekable(), Vec::new(), BTreeSet::new());
    while let Some(line) = lines.next() {
        match line.strip_prefix(holds) {
            Some(ours) if lines.next_if(|next| entry(kind, next) == entry(kind, ours)).is_some() => {}
            Some(ours) => edited.extend(key_of(ours)),
            None => kept.push(line),
        }
    }
    let back = |line: &'a str| match line.strip_prefix(was) {
        Some(own) => key_of(own).is_none_or(|key| !edited.contains(key)).then_some(own),
        None => Some(line),
    };
    kept.into_iter().filter_map(back).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pinned(text: &str, change: &str, key: &str, want: Option<&[&str]>) -> String {
        let want = want.map(|values| values.iter().map(|it| it.to_string()).collect());
        rewrite(text, TableKind::Map, &change.parse().unwrap(), &[(key.into(), want)].into()).text
    }

    #[test]
    fn an_edit_of_a_pinned_line_outlasts_the_pin() {
        let edited = pinned("a 1\nb 2\n", "C", "a", Some(&["ours"])).replace("\na ours", "\na theirs");
        assert_eq!(pinned(&edited, "C", "a", None), "a theirs\nb 2\n");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn pins_change_their_keys_alone_and_leave_no_trace(
            text in "((a|b|c|#a| a|\t#b)( 1|\t2 3 |)(\n|\r\n|\n\n)){0,6}(a 4|)",
            key in "a|#b|z",
            deletes: bool,
        ) {
            let want: &[&str] = if deletes { &[] } else { &["x # y"] };
            let both = pinned(&pinned(&text, "C", &key, Some(want)), "D", "c", Some(&["9"]));
            let ours = pinned(&both, "D", "c", None);
            let read = |text, same| {
                Vec::from_iter(str::lines(text).filter_map(|it| entry(TableKind::Map, it)).filter(|it| (it.0 == key) == same))
            };
            prop_assert_eq!(read(&ours, false), read(&text, false));
            prop_assert_eq!(Vec::from_iter(read(&ours, true).iter().map(|it| it.1)), want);
            prop_assert_eq!(&pinned(&ours, "C", &key, Some(want)), &ours);
            prop_assert_eq!(pinned(&ours, "C", &key, None), text);
        }
    }
}
