//! The fleet at a glance: one cell a node, by zone and role. If that does not fit, a cell stands
//! for several nodes and shows the worst of them.

use std::collections::BTreeMap;

use ratatui::{prelude::*, widgets::Paragraph};

use super::{layout::Scene, theme};
use crate::view::Condition;

pub struct Cells {
    pub lines: Vec<Line<'static>>,
    nodes_a_cell: usize,
}

pub fn lines(scene: &Scene, width: u16, most_lines: u16) -> Cells {
    let mut zones = BTreeMap::<&str, BTreeMap<&str, Vec<Condition>>>::new();
    for (condition, _, view) in &scene.nodes {
        zones.entry(view.zone.as_ref()).or_default().entry(view.role.as_ref()).or_default().push(*condition);
    }
    let indent = zones.keys().map(|zone| zone.len() + 1).max().unwrap_or(0).min(usize::from(width) / 3);
    let room = usize::from(width).saturating_sub(indent).max(1);
    let lay_out = |nodes_a_cell: usize| {
        let mut lines = Vec::new();
        for (zone, roles) in &zones {
            let (mut line, mut used) = (Line::from(format!("{zone:indent$.indent$}").bold()), 0);
            for (role, conditions) in roles {
                let label = Span::styled(format!(" {role} "), theme::DIM);
                let cells =
                    conditions.chunks(nodes_a_cell).filter_map(|nodes| nodes.iter().min()).map(|worst| {
                        let (symbol, _, style) = theme::look(*worst);
                        (Span::styled(symbol, style), 1)
                    });
                for (span, width) in std::iter::once((label, role.len() + 2)).chain(cells) {
                    if used > 0 && used + width + usize::from(width > 1) > room {
                        lines.push(std::mem::replace(
                            &mut line,
                            Line::from(" ".repeat(indent + usize::from(width == 1))),
                        ));
                        used = usize::from(width == 1);
                    }
                    line.push_span(span);
                    used += width;
                }
            }
            lines.push(line);
        }
        Cells { lines, nodes_a_cell }
    };
    let least = scene.nodes.len().div_ceil(room * usize::from(most_lines)).max(1);
    let sizes = std::iter::successors(Some(least), |size| Some(size + size.div_ceil(2)))
        .take_while(|size| *size <= scene.nodes.len());
    sizes.map(lay_out).find(|cells| cells.lines.len() <= most_lines.into()).unwrap_or_else(|| {
        let mut cells = lay_out(least);
        cells.lines.truncate(most_lines.into());
        cells
    })
}

pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene, cells: Cells) {
    let mut counts = BTreeMap::<_, usize>::new();
    scene.nodes.iter().for_each(|(condition, ..)| *counts.entry(*condition).or_default() += 1);
    let mut legend = Line::default();
    for (condition, count) in counts {
        let (symbol, word, style) = theme::look(condition);
        legend.push_span(Span::styled(format!("{symbol} {count} {word} "), style));
    }
    if cells.nodes_a_cell > 1 {
        legend
            .push_span(Span::styled(format!("(a cell is the worst of {}) ", cells.nodes_a_cell), theme::DIM));
    }
    let inner = theme::panel(frame, area, "fleet", legend);
    frame.render_widget(Paragraph::new(cells.lines), inner);
}
