//! Markdown in which users' text stays text.

use crate::model::text;

/// Names and reasons stay text: nothing in them can become markup, a link or a mention.
pub fn literal(words: impl ToString) -> String {
    let words = text::clean(&words.to_string());
    if words.chars().all(|c| c.is_alphanumeric() || " ,;:.-()/%'".contains(c))
        && !words.contains("://")
        && !words.contains("www.")
    {
        return words;
    }
    // Inside a code span only the backtick is special, and in a table the bar.
    let longest_run = backticks_in(&words);
    let (fence, pad) = ("`".repeat(longest_run + 1), if longest_run > 0 { " " } else { "" });
    format!("{fence}{pad}{}{pad}{fence}", words.replace("\\|", "\\ |").replace('|', "\\|"))
}

pub fn section<const N: usize>(
    out: &mut String,
    title: &str,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    let rows: String =
        rows.into_iter().map(|row| format!("| {} |\n", row.map(literal).join(" | "))).collect();
    *out += &format!("\n## {title}\n\n");
    *out += &if rows.is_empty() {
        "None.\n".into()
    } else {
        format!("| {} |\n{}|\n{rows}", header.join(" | "), "|---".repeat(N))
    };
}

/// A block in which nothing is markup.
pub fn fenced(lines: &[String]) -> String {
    let body = String::from_iter(lines.iter().map(|line| text::clean(line) + "\n"));
    let fence = "`".repeat(backticks_in(&body).max(2) + 1);
    format!("{fence}text\n{body}{fence}\n")
}

/// The most in a row.
fn backticks_in(words: &str) -> usize {
    words.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_cannot_become_markup() {
        assert_eq!(fenced(&["a\n```".into()]), "````text\na ```\n````\n");
        assert_eq!(literal("zone b rebuild"), "zone b rebuild");
        assert_eq!(literal("<b>@all</b> | x\n# y"), "`<b>@all</b> \\| x # y`");
        assert_eq!(literal("a `b` \u{1b}[2J"), "`` a `b` \u{fffd}[2J ``");
    }
}
