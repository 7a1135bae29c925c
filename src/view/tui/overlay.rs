//! What is drawn over the panels: a question, the help, the warning on quitting, a node's rows.

use std::collections::BTreeMap;

use ratatui::{
    layout::Constraint::{Fill, Length},
    prelude::*,
    widgets::{Block, BorderType, Clear, Padding, Paragraph, Row, Table, Wrap},
};

use super::{App, Wants, app::Mode, keys::BINDINGS, layout::Scene, nodes, theme};
use crate::{
    model::{Observation, text},
    view::Condition,
};

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App, scene: &Scene) {
    app.questions.retain(|question| !question.answer.is_closed());
    if let Some(question) = app.questions.front() {
        let (title, typed) = match question.wants {
            Wants::Secret => ("a login is waiting", "•".repeat(app.typed.chars().count())),
            Wants::OneOf(_) => ("the runbook is waiting", text::clean(&app.typed)),
        };
        let lines = vec![
            text::clean(&question.text).into(),
            "".into(),
            Line::from(typed + "▏").bold(),
            Line::styled("enter sends it, esc declines", theme::DIM),
        ];
        return dialog(frame, area, title, lines);
    }
    match app.mode {
        Mode::Help => dialog(frame, area, "keys", help()),
        Mode::Quitting => {
            let id = text::some_of(scene.board.changes.keys(), 1);
            let id = if scene.board.changes.len() == 1 { id.as_str() } else { "ID" };
            let go_on = if scene.board.run.wave.is_some() || scene.board.run.steps.is_some() {
                "resume"
            } else {
                "watch"
            };
            let lines = vec![
                Line::styled("Holds will no longer be repaired after a reload.", theme::BAD),
                "Nothing is undone, and pins stay in place.".into(),
                "".into(),
                format!("To go on:    hafleet {go_on} {id}").into(),
                format!("To restore:  hafleet restore {id}").into(),
                "".into(),
                Line::styled("q or y quits, any other key stays", theme::DIM),
            ];
            dialog(frame, area, "quit?", lines);
        }
        Mode::Node(scrolled) => {
            app.mode = node(frame, area, app, scene, scrolled).map_or(Mode::Browsing, Mode::Node)
        }
        Mode::Browsing | Mode::Filtering => {}
    }
}

fn frame_in(frame: &mut Frame, area: Rect, title: &str) -> Rect {
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .padding(Padding::horizontal(1))
        .title(format!(" {title} ").bold());
    let inner = block.inner(area);
    frame.render_widget(Clear, area);
    frame.render_widget(block, area);
    inner
}

fn dialog(frame: &mut Frame, area: Rect, title: &str, lines: Vec<Line>) {
    let width = lines.iter().map(Line::width).max().unwrap_or(0).clamp(36, 72);
    let height: usize = lines.iter().map(|line| line.width().div_ceil(width).max(1)).sum();
    let inner =
        frame_in(frame, area.centered(Length(width as u16 + 4), Length(height.min(100) as u16 + 2)), title);
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }), inner);
}

fn help() -> Vec<Line<'static>> {
    use Condition as C;
    let keys = BINDINGS
        .iter()
        .map(|binding| Line::from(vec![format!("{:15}", binding.label).bold(), binding.help.into()]));
    let legend = |conditions: &[Condition]| {
        conditions
            .iter()
            .map(|it| theme::look(*it))
            .map(|(symbol, word, style)| Span::styled(format!("{symbol} {word:9} "), style))
            .collect()
    };
    keys.chain([
        "".into(),
        legend(&[C::Failed, C::Unheld, C::Unknown, C::Working, C::Waiting]),
        legend(&[C::NoServer, C::Stopped, C::Held, C::Done, C::Serving]),
    ])
    .collect()
}

/// Returns how far the rows are really scrolled, or `None` if there is no node to show.
fn node(frame: &mut Frame, area: Rect, app: &App, scene: &Scene, scrolled: usize) -> Option<usize> {
    let (condition, name, view) =
        scene.nodes.iter().find(|(_, name, _)| Some(*name) == app.selected.as_ref())?;
    let (symbol, word, style) = theme::look(*condition);
    let inner = frame_in(frame, area, &format!("{name} · {} · {}", view.zone, view.role));
    let snapshot = view
        .observation
        .as_ref()
        .and_then(Observation::snapshot)
        .filter(|_| !scene.board.is_unknown(view, scene.now));
    let worker = snapshot
        .map(|it| format!("HAProxy {}, worker {}", text::clean(&it.version), it.worker.pid))
        .unwrap_or_default();
    let status = Line::from(vec![
        Span::styled(format!("{symbol} {word}  {}  ", nodes::remark(*condition, view)), style),
        Span::styled(worker, theme::DIM),
    ]);
    let [top, below] = Layout::vertical([
        Length(status.width().div_ceil(inner.width.max(1).into()).min(5) as u16 + 1),
        Fill(1),
    ])
    .areas(inner);
    frame.render_widget(Paragraph::new(status).wrap(Wrap { trim: true }), top);
    let Some(snapshot) = snapshot else { return Some(0) };

    let wanted: BTreeMap<_, _> = view.wanted.values().flatten().map(|(id, want)| (id, *want)).collect();
    let mut rows: Vec<_> = snapshot.rows.iter().collect();
    rows.sort_by_key(|(id, _)| !wanted.contains_key(id));
    let scrolled = scrolled.min(rows.len().saturating_sub(below.height.saturating_sub(1).into()));
    let widest = rows
        .iter()
        .map(|(id, _)| id.backend.as_ref().len() + id.server.as_ref().len() + 3)
        .max()
        .unwrap_or(0);
    let lines = rows.iter().skip(scrolled).take(below.height.into()).map(|(id, row)| {
        let (now, want) = (row.bits.effective(), wanted.get(id));
        let (mark, style) = match want {
            Some(want) if *want == now => ("✓", theme::GOOD),
            Some(_) => ("≠", theme::NOTABLE),
            None => (" ", Style::new()),
        };
        let health = if now == crate::model::Admin::Maint { "-".into() } else { row.health.to_string() };
        let weight = format!("{}{}", row.weight, if row.backup { " bk" } else { "" });
        Row::new([
            format!("{mark} {id}"),
            want.map_or("", |want| want.label()).into(),
            now.label().into(),
            health,
            weight,
            row.sessions.to_string(),
            row.rate.to_string(),
        ])
        .style(style)
    });
    let name_width = widest.min(usize::from(below.width).saturating_sub(37)) as u16;
    let header = Row::new(["  ROW", "WANT", "ADMIN", "HEALTH", "WEIGHT", "SESS", "RATE"]).style(theme::DIM);
    frame.render_widget(Table::new(lines, [name_width, 5, 5, 7, 6, 4, 4].map(Length)).header(header), below);
    Some(scrolled)
}
