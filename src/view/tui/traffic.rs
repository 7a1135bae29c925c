//! Where the requests are going, a sample a second.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use ratatui::{
    layout::Constraint::{Fill, Length},
    prelude::*,
    widgets::Sparkline,
};

use super::{flows::Flows, layout::Scene, theme};
use crate::model::{Zone, text};

const KEPT: usize = 240;
const MOST_LINES: usize = 5;

/// `None` where no node of the series could be seen.
type Series = VecDeque<Option<u64>>;

#[derive(Default)]
pub struct History {
    sampled: Option<Timestamp>,
    selected: Series,
    others: Series,
    errors: Series,
    latency: Series,
    zones: BTreeMap<Zone, Series>,
}

impl History {
    pub fn sample(&mut self, scene: &Scene, flows: &Flows) {
        if self.sampled.is_some_and(|at| text::between(at, scene.now).as_secs() == 0) {
            return;
        }
        self.sampled = Some(scene.now);
        let (mut selected, mut others, mut zones) = (None, None, BTreeMap::new());
        for (_, _, view) in &scene.nodes {
            let zone = zones.entry(&view.zone).or_insert(None);
            if !scene.board.is_unknown(view, scene.now) {
                [&mut selected, &mut others, zone]
                    .into_iter()
                    .zip(view.rates)
                    .for_each(|(sum, rate)| *sum.get_or_insert(0) += rate);
            }
        }
        let push = |series: &mut Series, rate| {
            series.truncate(KEPT);
            series.push_front(rate);
        };
        push(&mut self.selected, selected);
        push(&mut self.others, others);
        let total = flows.total();
        push(&mut self.errors, total.map(|it| it.errors.ceil() as u64));
        push(&mut self.latency, total.map(|it| it.latency_ms().unwrap_or(0.0).round() as u64));
        self.zones.retain(|zone, _| zones.contains_key(zone));
        zones.into_iter().for_each(|(zone, rate)| push(self.zones.entry(zone.clone()).or_default(), rate));
    }

    pub fn height(&self) -> u16 {
        1 + self.zones.len().clamp(4, MOST_LINES) as u16
    }
}

pub fn draw(frame: &mut Frame, area: Rect, history: &History) {
    let inner = theme::panel(frame, area, "traffic", Span::styled("(sessions a second) ", theme::DIM));
    let [left, right] = Layout::horizontal([Fill(1), Fill(1)]).spacing(3).areas(inner);
    let [left, errors, latency] = Layout::vertical([Length(2), Length(1), Length(1)]).areas(left);
    column(frame, errors, &[("errors      ", &history.errors, Color::Red)]);
    column(frame, latency, &[("latency, ms ", &history.latency, Color::Yellow)]);
    column(
        frame,
        left,
        &[
            ("held servers", &history.selected, Color::Magenta),
            ("taking over", &history.others, Color::Green),
        ],
    );
    column(
        frame,
        right,
        &Vec::from_iter(history.zones.iter().map(|(zone, series)| (zone.as_ref(), series, Color::Cyan))),
    );
}

/// The series of one column share a scale, so that they can be compared.
fn column(frame: &mut Frame, area: Rect, all: &[(&str, &Series, Color)]) {
    let label_width = all.iter().map(|(label, ..)| label.len()).max().unwrap_or(0).min(16) as u16;
    let peak = all
        .iter()
        .flat_map(|(_, series, _)| series.iter().take(area.width.into()))
        .flatten()
        .max()
        .copied()
        .unwrap_or(0)
        .max(1);
    for ((label, series, colour), row) in all.iter().zip(area.rows()) {
        let [name, bars, value] =
            Layout::horizontal([Length(label_width), Fill(1), Length(5)]).spacing(1).areas(row);
        // A trickle must not look like nothing.
        let visible =
            series.iter().map(|rate| rate.map(|rate| if rate == 0 { 0 } else { (rate * 7).div_ceil(peak) }));
        let line = Sparkline::default()
            .data(visible.collect::<Vec<_>>())
            .max(8)
            .absent_value_symbol("?")
            .fg(*colour);
        let now = series.front().copied().flatten().map_or("?".into(), |rate| {
            if rate < 100_000 { rate.to_string() } else { format!("{}k", rate / 1000) }
        });
        frame.render_widget(*label, name);
        frame.render_widget(line.direction(ratatui::widgets::RenderDirection::RightToLeft), bars);
        frame.render_widget(Line::from(now).bold().right_aligned(), value);
    }
}
