//! The two top lines, and the banners under them.

use std::cmp::Ordering;

use ratatui::prelude::*;

use super::{App, layout::Scene, theme};
use crate::{
    events::GateState,
    model::{Period, Title, text},
    view::RunView,
};

pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene) {
    let (board, run) = (scene.board, &scene.board.run);
    let changes = Some(text::some_of(board.changes.keys(), 3)).filter(|ids| !ids.is_empty());
    let title = text::join(
        [Some(board.fleet.to_string()), changes, Some(text::clean(&run.title))].into_iter().flatten(),
        " │ ",
    );
    let lines = [Line::from(format!(" hafleet │ {title}")).bold().reversed(), progress(run, scene)];
    lines.into_iter().zip(area.rows()).for_each(|(line, row)| frame.render_widget(line, row));
}

fn clock(length: std::time::Duration) -> Period {
    Period::secs(length.as_secs_f64().round() as u64)
}

fn progress(run: &RunView, scene: &Scene) -> Line<'static> {
    let until = |time| text::between(scene.now, time);
    let mut parts =
        Vec::from_iter(run.batches.map(|(done, of)| format!("batch {} of {of}", of.min(done + 1)).bold()));
    if let Some((begun, of)) = run.wave {
        parts.push(
            if begun == 0 { format!("wave 1 of {of} is next") } else { format!("wave {begun} of {of}") }
                .bold(),
        );
        parts.extend(
            run.next_wave.filter(|_| !run.paused).map(|at| format!("next in {}", clock(until(at))).into()),
        );
    }
    parts.push(format!("elapsed {}", clock(text::between(scene.board.started, scene.now))).into());
    let left = match run.wave {
        Some((begun, of)) if begun > 0 && begun < of && !run.paused => {
            Some(run.interval * (of - begun - 1) as u32 + run.next_wave.map_or(run.interval, until))
        }
        _ => run.until.map(until),
    };
    parts.extend(left.map(|left| format!("~{} left", clock(left)).into()));
    parts.extend(match run.gate {
        _ if run.wave.is_none() => None,
        GateState::Idle => None,
        GateState::Checking => Some("gate ◐ checking".cyan()),
        GateState::Passed => Some(Span::styled("gate ✓ passed", theme::GOOD)),
        GateState::Failing(_) => Some(Span::styled("gate ✗ FAILING", theme::BAD)),
    });
    let views = || scene.nodes.iter().map(|(_, _, view)| view);
    let repairs: u64 = views().map(|view| view.repairs).sum();
    if run.wave.is_none() {
        parts.push(text::count(views().map(|view| view.reloads).sum::<u64>() as usize, "reload").into());
        parts.push(Span::styled(
            text::count(repairs as usize, "repair"),
            if repairs > 0 { theme::NOTABLE } else { Style::new() },
        ));
    }
    let mut spans: Vec<_> =
        parts.into_iter().flat_map(|part| [Span::styled(" · ", theme::DIM), part]).collect();
    spans[0] = " ".into();
    spans.into()
}

/// It begins near the step in hand, which is in view however many there are.
fn steps(all: &[Title], done: usize) -> Line<'static> {
    let shown =
        all.iter().enumerate().skip(done.saturating_sub(2)).take(40).map(|(at, name)| match at.cmp(&done) {
            Ordering::Less => Span::styled(format!("  ✓ {name}"), theme::GOOD),
            Ordering::Equal => format!("  ▶ {name}").bold().cyan(),
            Ordering::Greater => Span::styled(format!("  · {name}"), theme::DIM),
        });
    let place = format!(" step {} of {}", all.len().min(done + 1), all.len()).bold();
    [place].into_iter().chain(shown).collect()
}

/// What must not be missed, a full-width line each.
pub fn banners(app: &App, scene: &Scene) -> Vec<Line<'static>> {
    let (board, run) = (scene.board, &scene.board.run);
    let banner = |words: &str, colour: Color| Line::from(text::clean(words)).fg(colour).bold().reversed();
    let mut all = Vec::from_iter(run.steps.as_ref().map(|(all, done)| steps(all, *done)));
    if let Some(touch) = board.touch {
        let words = format!(">>>  {}  <<<", touch.to_string().to_uppercase());
        all.extend(["", &words, ""].map(|line| banner(line, Color::Yellow).centered()));
    }
    if app.stopping {
        all.push(banner(" STOPPING: finishing the writes in flight. Ctrl-C again aborts.", Color::Yellow));
    } else if let Some(at) = run.giving_up {
        all.push(banner(
            &format!(
                " STOPPED by failures. r retries them; exiting in {}",
                clock(text::between(scene.now, at))
            ),
            Color::Red,
        ));
    } else if run.paused && run.wave.is_some() {
        all.push(banner(" PAUSED: holds are still repaired. n starts one wave, p continues.", Color::Cyan));
    }
    if let GateState::Failing(why) = &run.gate {
        all.push(banner(&format!(" GATE: {why}"), Color::Red));
    }
    all.extend(board.store_error.iter().map(|error| banner(&format!(" STORE: {error}"), Color::Red)));
    for (id, expires) in &board.changes {
        let late = expires.filter(|at| *at < scene.now).map(|at| clock(text::between(at, scene.now)));
        all.extend(late.map(|late| {
            banner(&format!(" {id} is OVERDUE by {late}; its holds stay in place"), Color::Magenta)
        }));
    }
    all
}
