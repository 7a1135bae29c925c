//! The table of backends, each followed by its servers, summed over the nodes that can be seen.

use std::cmp::Ordering;

use ratatui::{
    layout::Constraint::{Fill, Length},
    prelude::*,
    widgets::{Cell, Row, Table},
};

use super::{
    App,
    app::BackendOrder,
    flows::{Flow, Out},
    layout::Scene,
    theme,
};
use crate::model::text;

/// The columns between the name and the note, and their widths.
const NUMBERS: [(&str, u16); 5] = [("UP ON", 9), ("SESS", 5), ("REQ/S", 6), ("ERR/S", 5), ("ERR%", 4)];
const NARROWEST_NOTE: u16 = 16;

/// Ties stay in the order of their names.
fn compare(order: BackendOrder, a: &Flow, b: &Flow) -> Ordering {
    let errors = || b.errors.unwrap_or(0.0).total_cmp(&a.errors.unwrap_or(0.0));
    let worst = |flow: &Flow| (!flow.is_failing(), flow.out.is_empty(), flow.out.keys().next().copied());
    match order {
        BackendOrder::Trouble => worst(a).cmp(&worst(b)),
        BackendOrder::Name => Ordering::Equal,
        BackendOrder::Requests => b.requests.total_cmp(&a.requests),
        BackendOrder::Errors => errors(),
        BackendOrder::Sessions => b.sessions.cmp(&a.sessions),
    }
}

/// A trickle must not look like nothing.
fn figure(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        ..0.95 => format!("{:.1}", value.max(0.1)),
        ..99_999.5 => format!("{value:.0}"),
        _ => format!("{:.0}k", value / 1000.0),
    }
}

fn note(flow: &Flow) -> String {
    let why = |out: &Out| match out {
        Out::NoServer => "no server",
        Out::Down => "DOWN",
        Out::NoAddress => "no address",
        Out::NoWeight => "weight 0",
        Out::Held(admin) => admin.label(),
    };
    text::join(flow.out.iter().map(|(out, nodes)| format!("{} on {nodes}", why(out))), ", ")
}

fn line(name: Span<'static>, flow: &Flow, note_width: u16) -> Row<'static> {
    let right = |words: String| Cell::from(Line::from(words).right_aligned());
    let failing = if flow.is_failing() { theme::BAD } else { theme::DIM };
    let share = flow.errors.filter(|_| flow.requests > 0.0).map(|errors| errors / flow.requests * 100.0);
    let broken = flow.out.contains_key(&Out::NoServer) || flow.out.contains_key(&Out::Down);
    Row::new([
        Cell::from(name),
        right(format!("{}/{}", flow.nodes - flow.out.values().sum::<usize>(), flow.nodes)),
        right(figure(flow.sessions as f64)),
        right(figure(flow.requests)),
        right(flow.errors.map_or("-".into(), figure)).style(failing),
        right(share.map_or("-".into(), |share| figure(share.min(100.0)))).style(failing),
        Cell::from(format!(" {}", theme::fit(note(flow), note_width))).style(if broken {
            theme::BAD
        } else {
            Style::new()
        }),
    ])
}

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App, scene: &Scene) {
    let (filter, order, seen) = (app.filter.to_lowercase(), app.backend_order, app.flows.nodes());
    let mut backends = Vec::from_iter(app.flows.backends());
    backends.sort_by(|a, b| compare(order, &a.1.whole, &b.1.whole));
    let mut lines = Vec::new();
    for (name, backend) in backends {
        let mut servers = Vec::from_iter(&backend.servers);
        servers.retain(|(server, _)| {
            filter.is_empty() || format!("{name}/{server}").to_lowercase().contains(&filter)
        });
        servers.sort_by(|a, b| compare(order, a.1, b.1));
        lines.extend((!servers.is_empty()).then(|| ("", name.as_ref(), &backend.whole)));
        lines.extend(servers.into_iter().map(|(server, flow)| ("  ", server.as_ref(), flow)));
    }

    let room = usize::from(area.height.saturating_sub(2));
    let moved = app.first_backend_line.saturating_add_signed(std::mem::take(&mut app.pending_move));
    app.first_backend_line = moved.min(lines.len().saturating_sub(room));
    let window = app.first_backend_line..lines.len().min(app.first_backend_line + room);
    let mut remark = format!("{} by {order}, ", theme::place(&window, lines.len()));
    remark += &match scene.nodes.len() {
        all if all == seen => format!("on {} ", text::count(all, "node")),
        all => format!("on only {seen} of {all} nodes "),
    };
    remark += &theme::matching(&filter);
    let inner = theme::panel(frame, area, "backends", Span::styled(remark, theme::DIM));

    let left = inner.width.saturating_sub(NUMBERS.iter().map(|(_, width)| width + 1).sum::<u16>() + 2);
    let widest = lines.iter().map(|(indent, name, _)| indent.len() + name.len()).max().unwrap_or(0);
    let name_width = widest.max(16).min(left.saturating_sub(NARROWEST_NOTE).max(8).into()) as u16;
    let rows = lines[window].iter().map(|(indent, name, flow)| {
        let style = if indent.is_empty() { Style::new().bold() } else { Style::new() };
        let name = Span::styled(theme::fit(format!("{indent}{name}"), name_width), style);
        line(name, flow, left.saturating_sub(name_width))
    });
    let titles = NUMBERS.map(|(title, _)| Cell::from(Line::from(title).right_aligned()));
    let header = Row::new([Cell::from("BACKEND, SERVER")].into_iter().chain(titles).chain([" NOTE".into()]));
    let widths = [Length(name_width)].into_iter().chain(NUMBERS.map(|it| Length(it.1))).chain([Fill(1)]);
    frame.render_widget(Table::new(rows, widths).header(header.style(theme::DIM)), inner);
}
