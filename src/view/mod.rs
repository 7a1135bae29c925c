//! Turns facts into text, JSON, Markdown, metrics and the live screen. Nothing here decides.

mod board;
pub mod changes;
mod command_line;
pub mod drill;
pub mod event;
pub mod findings;
pub mod health;
pub mod json;
pub mod log;
pub mod markdown;
mod markup;
pub mod metrics;
pub mod notify;
pub mod plan;
pub mod pool;
pub mod runbook;
pub mod status;
pub mod tables;
pub mod tui;
pub mod verdict;

pub use board::{Board, Condition, NodeView, RunView};

use crate::model::text;

/// The most lines of a plan or a status, which leaves room for a progress line or two.
const ONE_SCREEN: usize = 38;

/// Cuts `lines` down to `most`, the last of which says how many are missing.
pub fn shorten(lines: &mut Vec<String>, most: usize) {
    if lines.len() > most {
        let more = lines.split_off(most - 1).len();
        lines.push(format!("and {more} more (--full prints all)"));
    }
}

/// Aligned columns, two spaces apart. The last column is left ragged, so it may be long.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let cleaned = rows.into_iter().map(|row| row.map(|cell| text::clean(&cell)));
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(cleaned).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.chars().count())));
        format!("{}\n", text::join(cells, "  ").trim_end())
    };
    rows.iter().map(line).collect()
}
