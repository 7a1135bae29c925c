//! The event log, newest last. Routine lines never push the latest notable one out of sight.

use ratatui::{prelude::*, widgets::Paragraph};

use super::theme;
use crate::{
    view::Board,
    view::event::{Tone, describe},
};

pub fn draw(frame: &mut Frame, area: Rect, board: &Board) {
    let inner = theme::panel(frame, area, "events", Span::styled("(UTC) ", theme::DIM));
    let room = usize::from(inner.height);
    let mut newest_first =
        board.log.iter().rev().filter_map(|notice| Some((notice.record.at, describe(&notice.record.event)?)));
    let mut shown: Vec<_> = newest_first.by_ref().take(room).collect();
    let notable = |(_, (tone, _)): &(_, (Tone, String))| matches!(tone, Tone::Notable | Tone::Bad);
    if room > 2
        && !shown.iter().any(notable)
        && let Some(earlier) = newest_first.find(notable)
    {
        shown[room - 1] = earlier;
    }
    let line = |(at, (tone, words)): (jiff::Timestamp, (Tone, String))| {
        let (symbol, style) = theme::tone(tone);
        let words =
            theme::fit(words.replace("exposure at most ", "exposed ≤"), inner.width.saturating_sub(11));
        Line::from(vec![
            Span::styled(at.strftime("%H:%M:%S ").to_string(), theme::DIM),
            Span::styled(format!("{symbol} {words}"), style),
        ])
    };
    frame.render_widget(Paragraph::new(shown.into_iter().rev().map(line).collect::<Vec<_>>()), inner);
}
