//! Where the panels go. The smaller the window, the fewer there are; the header stays.

use jiff::Timestamp;
use ratatui::{
    layout::Constraint::{Fill, Length},
    prelude::*,
};

use super::{
    App,
    app::{Mode, Page},
    backends, events, fleet, header, nodes, overlay, scrollback, theme, traffic,
};
use crate::{
    model::{NodeName, text},
    view::{Board, Condition, NodeView},
};

const WIDE: u16 = 140;
const FIRST_NODES: u16 = 5;
const LAST_EVENTS: u16 = 3;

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
    app.flows.sample(&scene);
    app.history.sample(&scene, &app.flows);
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

    match app.page {
        Page::Nodes => nodes_page(frame, body, app, &scene),
        Page::Backends => {
            let traffic_height = if body.height >= 16 { app.history.height() } else { 0 };
            let [above, table] = Layout::vertical([Length(traffic_height), Fill(1)]).areas(body);
            traffic::draw(frame, above, &app.history);
            backends::draw(frame, table, app, &scene);
        }
        Page::Events => scrollback::draw(frame, body, app, board),
    }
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

/// The room goes to the fleet's cells, the first nodes, the last events and the traffic, in that
/// order. What is left is shared between more nodes and more events.
fn nodes_page(frame: &mut Frame, body: Rect, app: &mut App, scene: &Scene) {
    let wide = body.width >= WIDE;
    let fleet_width = if wide { body.width / 2 } else { body.width };
    let cells = fleet::lines(scene, fleet_width.saturating_sub(2), (body.height / 4).max(3));
    let fleet_height = cells.lines.len() as u16 + 1;
    let whole_table = scene.nodes.len().min(500) as u16 + 2;
    let least_table = whole_table.min(FIRST_NODES + 2);

    let mut spare = body.height.saturating_sub(fleet_height + least_table);
    let mut if_room = |height: u16| spare.checked_sub(height).inspect(|left| spare = *left).map(|_| height);
    let least_log = if_room(LAST_EVENTS + 1).or_else(|| if_room(2)).unwrap_or(0);
    let beside = if wide { fleet_height } else { 0 };
    let traffic_height = if_room(app.history.height().saturating_sub(beside));
    let log_height = match least_log {
        0 => 0,
        least => least + spare - (spare * 3).div_ceil(5).min(whole_table - least_table),
    };
    let above = fleet_height + traffic_height.unwrap_or(0);
    let [above, table, log] = Layout::vertical([Length(above), Fill(1), Length(log_height)]).areas(body);
    let [fleet_area, traffic_area] = match wide {
        true => Layout::horizontal([Length(fleet_width), Fill(1)]).spacing(1).areas(above),
        false => Layout::vertical([Length(fleet_height), Fill(1)]).areas(above),
    };
    fleet::draw(frame, fleet_area, scene, cells);
    traffic::draw(frame, traffic_area, &app.history);
    nodes::draw(frame, table, app, scene);
    events::draw(frame, log, scene.board);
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
        [("p", pause), ("n", "next"), ("r", "retry")].into_iter().filter(|_| board.run.wave.is_some());
    let page: &[_] = match app.page {
        Page::Nodes if board.run.wave.is_some() => &[("tab", "backends"), ("s", "sort")],
        Page::Nodes => &[("tab", "backends"), ("s", "sort"), ("enter", "rows")],
        Page::Backends => &[("tab", "events"), ("s", "sort")],
        Page::Events => &[("tab", "nodes"), ("↑↓", "scroll")],
    };
    let keys = steering.chain(page.iter().copied()).chain([("/", "filter"), ("?", "help"), ("q", "quit")]);
    keys.flat_map(|(key, does)| [format!(" {key}").bold(), Span::styled(format!(" {does} "), theme::DIM)])
        .collect()
}
