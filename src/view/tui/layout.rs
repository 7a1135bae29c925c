//! Where the panels go. The smaller the window, the fewer there are; the header stays.

use jiff::Timestamp;
use ratatui::{
    layout::Constraint::{Fill, Length},
    prelude::*,
};

use super::{App, app::Mode, events, fleet, header, nodes, overlay, theme, traffic};
use crate::{
    model::{NodeName, text},
    view::{Board, Condition, NodeView},
};

const WIDE: u16 = 140;

/// One frame's facts, judged once.
pub struct Scene<'a> {
    pub board: &'a Board,
    pub now: Timestamp,
    pub nodes: Vec<(Condition, &'a NodeName, &'a NodeView)>,
}

pub fn draw(frame: &mut Frame, app: &mut App, board: &Board, now: Timestamp) {
    let scene = Scene {
        board,
        now,
        nodes: board.nodes.iter().map(|(name, view)| (board.condition(view, now), name, view)).collect(),
    };
    app.history.sample(&scene);
    let area = frame.area();
    let banners = header::banners(app, &scene);
    let [top, alert, body, bottom] = Layout::vertical([
        Length(2),
        Length(banners.len() as u16),
        Fill(1),
        Length(u16::from(area.height > 4)),
    ])
    .areas(area);
    header::draw(frame, top, &scene);
    banners.into_iter().zip(alert.rows()).for_each(|(banner, row)| frame.render_widget(banner, row));

    let wide = area.width >= WIDE;
    let if_room = |needed: u16, height: u16| if body.height >= needed { height } else { 0 };
    let fleet_width = if wide { area.width / 2 } else { area.width };
    let cells = fleet::lines(&scene, fleet_width.saturating_sub(2), (body.height / 3).max(3));
    let (fleet_height, traffic_height) = (cells.lines.len() as u16 + 1, if_room(16, app.history.height()));
    let (fleet_area, traffic_area, rest) = if wide {
        let [above, rest] = Layout::vertical([Length(fleet_height.max(traffic_height)), Fill(1)]).areas(body);
        let [left, right] = Layout::horizontal([Length(fleet_width), Fill(1)]).spacing(1).areas(above);
        (left, right, rest)
    } else {
        Layout::vertical([Length(fleet_height), Length(traffic_height), Fill(1)]).areas(body).into()
    };
    let table_height = (rest.height * 3 / 5).min(scene.nodes.len().min(500) as u16 + 2);
    let [table, log] =
        Layout::vertical([Fill(1), Length(if_room(12, rest.height - table_height))]).areas(rest);
    fleet::draw(frame, fleet_area, &scene, cells);
    traffic::draw(frame, traffic_area, &app.history);
    nodes::draw(frame, table, app, &scene);
    events::draw(frame, log, board);
    frame.render_widget(footer(app, board), bottom);
    overlay::draw(frame, body, app, &scene);
    if !app.colour {
        frame
            .buffer_mut()
            .content
            .iter_mut()
            .for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
    }
}

fn footer(app: &App, board: &Board) -> Line<'static> {
    if app.mode == Mode::Filtering {
        return Line::from(vec![
            format!(" /{}▏", text::clean(&app.filter)).bold(),
            Span::styled("  enter keeps it, esc clears it", theme::DIM),
        ]);
    }
    let pause = if board.run.paused { "continue" } else { "pause" };
    let steering =
        [("p", pause), ("n", "next wave"), ("r", "retry")].into_iter().filter(|_| board.run.wave.is_some());
    let keys = steering.chain([("/", "filter"), ("enter", "rows"), ("?", "help"), ("q", "quit")]);
    keys.flat_map(|(key, does)| [format!(" {key}").bold(), Span::styled(format!(" {does} "), theme::DIM)])
        .collect()
}
