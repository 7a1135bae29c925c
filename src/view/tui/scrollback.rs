//! The event log on a page of its own: whole lines, as far back as the board keeps them.

use ratatui::{prelude::*, widgets::Paragraph};

use super::{App, theme};
use crate::view::{Board, event::describe};

/// The time and the symbol.
const MARGIN: usize = 11;

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App, board: &Board) {
    let filter = app.filter.to_lowercase();
    let (room, width) =
        (usize::from(area.height.saturating_sub(1)), usize::from(area.width.saturating_sub(2)));
    // A line is known by its event's number and its place in that, so new events do not move it.
    let mut lines = Vec::new();
    for (notice, number) in board.log.iter().zip(board.events_dropped..) {
        let described = describe(&notice.record.event);
        let Some((tone, words)) = described.filter(|(_, words)| words.to_lowercase().contains(&filter))
        else {
            continue;
        };
        let letters = Vec::from_iter(words.chars());
        let pieces = letters.chunks(width.saturating_sub(MARGIN).max(20)).map(String::from_iter);
        lines.extend(
            pieces.enumerate().map(|(piece, words)| ((number, piece), notice.record.at, tone, words)),
        );
    }
    let last_page = lines.len().saturating_sub(room);
    let first = app.first_event.map_or(last_page, |top| lines.partition_point(|(place, ..)| *place < top));
    let first = first.saturating_add_signed(std::mem::take(&mut app.pending_move)).min(last_page);
    app.first_event = lines.get(first).filter(|_| first < last_page).map(|(place, ..)| *place);

    let window = first..lines.len().min(first + room);
    let following = if app.first_event.is_some() { "G follows the newest" } else { "following" };
    let remark =
        format!("(UTC) {}, {following} {}", theme::place(&window, lines.len()), theme::matching(&filter));
    let inner = theme::panel(frame, area, "events", Span::styled(remark, theme::DIM));
    let shown = lines.drain(window).map(|((_, piece), at, tone, words)| {
        let (symbol, style) = theme::tone(tone);
        let margin = match piece {
            0 => vec![
                Span::styled(at.strftime("%H:%M:%S ").to_string(), theme::DIM),
                Span::styled(symbol, style),
            ],
            _ => vec![" ".repeat(MARGIN - 1).into()],
        };
        Line::from_iter(margin.into_iter().chain([Span::styled(format!(" {words}"), style)]))
    });
    frame.render_widget(Paragraph::new(Vec::from_iter(shown)), inner);
}
