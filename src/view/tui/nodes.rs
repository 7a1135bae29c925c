//! The node table. Trouble sorts first, unless another order is chosen.

use std::cmp::Reverse;

use ratatui::{
    layout::Constraint::{Fill, Length},
    prelude::*,
    widgets::{Cell, Row, Table},
};

use super::{
    App,
    app::{Mode, NodeOrder},
    layout::Scene,
    theme,
};
use crate::{
    events::Activity,
    model::{NodeName, Observation, text},
    view::{Condition, NodeView},
};

/// What is wrong with the node, or what is being done to it.
pub fn remark(condition: Condition, view: &NodeView) -> String {
    let unseen =
        view.observation.as_ref().and_then(Observation::problem).filter(|_| condition == Condition::Unknown);
    let empty = format!("no server left in {}", text::some_of(&view.empty_backends, 3));
    text::clean(match (&view.activity, unseen, &view.alarm) {
        (Activity::Failed(why), ..) => why,
        (_, Some(why), _) => why,
        (_, _, Some(alarm)) => alarm,
        (Activity::Working(on), ..) => on,
        _ if condition == Condition::Unknown => "no answer lately",
        _ if condition == Condition::Unheld && view.shut_down => "running, but should be stopped",
        _ if !view.empty_backends.is_empty() => &empty,
        _ => "",
    })
}

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App, scene: &Scene) {
    let filter = app.filter.to_lowercase();
    let matches = |(condition, name, view): &&(Condition, &NodeName, &NodeView)| {
        filter.is_empty()
            || [name.as_ref(), view.zone.as_ref(), view.role.as_ref(), theme::look(*condition).1]
                .iter()
                .any(|it| it.to_lowercase().contains(&filter))
    };
    let mut shown: Vec<_> = scene.nodes.iter().filter(matches).collect();
    match app.node_order {
        NodeOrder::Trouble => shown.sort_by_key(|(condition, _, view)| (*condition, Reverse(view.repairs))),
        NodeOrder::Name => {}
        NodeOrder::Sessions => shown.sort_by_key(|(_, _, view)| Reverse(view.sessions)),
        NodeOrder::Reloads => shown.sort_by_key(|(_, _, view)| Reverse(view.reloads)),
    }

    let at = shown.iter().position(|(_, name, _)| Some(*name) == app.selected.as_ref()).unwrap_or(0);
    let by = std::mem::take(&mut app.pending_move);
    let at = at.saturating_add_signed(by).min(shown.len().saturating_sub(1));
    app.moved |= by != 0;
    let follows = app.moved || matches!(app.mode, Mode::Node(_));
    app.selected = shown.get(at).filter(|_| follows).map(|(_, name, _)| (*name).clone());
    let room = usize::from(area.height.saturating_sub(2)).max(1);
    app.first_line =
        app.first_line.min(shown.len().saturating_sub(room)).clamp((at + 1).saturating_sub(room), at);
    let window = &shown[app.first_line..shown.len().min(app.first_line + room)];

    let place = theme::place(&(app.first_line..app.first_line + window.len()), shown.len());
    let note = format!("{place} by {} {}", app.node_order, theme::matching(&filter));
    let inner = theme::panel(frame, area, "nodes", Span::styled(note, theme::DIM));
    let wide = inner.width >= 110;
    let widest = |width: fn(&(Condition, &NodeName, &NodeView)) -> usize| {
        shown.iter().map(|it| width(it)).max().unwrap_or(0).clamp(4, 40) as u16
    };
    let widths = [
        Length(widest(|it| it.1.as_ref().len())),
        Length(if wide { widest(|it| it.2.zone.as_ref().len()) } else { 0 }),
        Length(11),
        Length(shown.iter().map(|it| it.2.rows_wanted).max().unwrap_or(0).max(10).ilog10() as u16 * 2 + 3),
        Length(4),
        Length(if wide { 7 } else { 3 }),
        Length(4),
        Fill(1),
    ];
    let taken: u16 = widths.iter().map(|width| if let Length(cells) = width { cells + 1 } else { 1 }).sum();
    let right = |words: String| Cell::from(Line::from(words).right_aligned());
    let numbers =
        ["ROWS", "SESS", if wide { "RELOADS" } else { "RLD" }, "AGE"].map(|title| right(title.into()));
    let header = Row::new(
        ["NODE", "ZONE", "STATE"].map(Cell::from).into_iter().chain(numbers).chain([" NOTE".into()]),
    )
    .style(theme::DIM);
    let rows = window.iter().zip(app.first_line..).map(|((condition, name, view), line)| {
        let (symbol, word, style) = theme::look(*condition);
        // Counts from a node that cannot be seen would look like facts.
        let known = |words: String| if scene.board.is_unknown(view, scene.now) { "?".into() } else { words };
        let age = view.seen.map_or("-".into(), |seen| match text::between(seen, scene.now).as_secs() {
            seconds @ 0..100 => format!("{seconds}s"),
            seconds @ 100..6000 => format!("{}m", seconds / 60),
            seconds => format!("{}h", seconds / 3600),
        });
        let rows = if view.rows_wanted == 0 {
            "-".into()
        } else {
            format!("{}/{}", view.rows_wanted - view.rows_off, view.rows_wanted)
        };
        Row::new([
            Cell::from(Span::styled(
                name.as_ref(),
                if line == at { Style::new().reversed() } else { Style::new() },
            )),
            Cell::from(view.zone.as_ref()).style(theme::DIM),
            Cell::from(format!("{symbol} {word}")).style(style),
            right(known(rows)),
            right(known(view.sessions.to_string())),
            right(view.reloads.to_string()).style(if view.reloads > 0 { theme::NOTABLE } else { theme::DIM }),
            right(age).style(if *condition == Condition::Unknown { style } else { theme::DIM }),
            Cell::from(format!(
                " {}",
                theme::fit(remark(*condition, view), inner.width.saturating_sub(taken))
            ))
            .style(if *condition < Condition::Working { style } else { Style::new() }),
        ])
    });
    frame.render_widget(Table::new(rows, widths).header(header), inner);
}
