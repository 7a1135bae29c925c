//! Symbols and colours. Only the terminal's own palette is used and no background is assumed,
//! so light and dark both work; every state has a symbol, so colour is never needed.

use ratatui::{
    prelude::*,
    widgets::{Block, Borders},
};

use crate::{model::text, view::Condition, view::event::Tone};

pub const DIM: Style = Style::new().dim();
pub const BAD: Style = Style::new().red().bold();
pub const NOTABLE: Style = Style::new().magenta().bold();
pub const GOOD: Style = Style::new().green();

pub fn look(condition: Condition) -> (&'static str, &'static str, Style) {
    match condition {
        Condition::Failed => ("✗", "failed", BAD),
        Condition::Unheld => ("!", "not held", BAD),
        Condition::Unknown => ("?", "unknown", NOTABLE),
        Condition::Working => ("◐", "working", Style::new().cyan().bold()),
        Condition::Waiting => ("○", "waiting", Style::new()),
        Condition::NoServer => ("∅", "no server", BAD),
        Condition::Stopped => ("■", "stopped", GOOD),
        Condition::Held => ("●", "held", GOOD),
        Condition::Done => ("✓", "done", GOOD),
        Condition::Serving => ("·", "serving", Style::new()),
    }
}

pub fn tone(tone: Tone) -> (&'static str, Style) {
    match tone {
        Tone::Quiet => (" ", DIM),
        Tone::Plain => (" ", Style::new()),
        Tone::Good => ("✓", GOOD),
        Tone::Notable => ("»", NOTABLE),
        Tone::Bad => ("!", BAD),
    }
}

/// `words` in at most `width` cells. A cut is marked, since "21" of "210ms" would be a lie.
pub fn fit(words: String, width: u16) -> String {
    match words.chars().count() > width.into() {
        true => words.chars().take(usize::from(width).saturating_sub(1)).chain(['…']).collect(),
        false => words,
    }
}

/// Which of a list's lines are in view.
pub fn place(window: &std::ops::Range<usize>, lines: usize) -> String {
    format!("{}-{} of {lines}", window.start + usize::from(!window.is_empty()), window.end)
}

pub fn matching(filter: &str) -> String {
    if filter.is_empty() { String::new() } else { format!("matching \"{}\" ", text::clean(filter)) }
}

/// Draws a panel's rule with its title and a remark, and returns the room below.
pub fn panel<'a>(frame: &mut Frame, area: Rect, title: &'a str, remark: impl Into<Line<'a>>) -> Rect {
    let mut heading = Line::from(vec![
        Span::styled("─ ", DIM),
        Span::styled(title, Style::new().bold().not_dim()),
        " ".into(),
    ]);
    heading.extend(
        remark
            .into()
            .spans
            .into_iter()
            .map(|span| Span::styled(span.content, Style::new().not_dim().patch(span.style))),
    );
    let block = Block::new().borders(Borders::TOP).border_style(DIM).title(heading);
    let inner = block.inner(area).inner(Margin::new(1, 0));
    frame.render_widget(block, area);
    inner
}
