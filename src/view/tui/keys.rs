//! The keys, in one table that the help overlay shows too.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::app::{App, Mode, Page};
use crate::model::Control;

#[derive(Clone, Copy)]
enum Action {
    Steer(Control),
    Move(isize),
    Show(Mode),
    /// To that page, or from it back to the nodes.
    Turn(Page),
    NextPage,
    Sort,
    Back,
}

pub struct Binding {
    keys: &'static [(KeyCode, Action)],
    pub label: &'static str,
    pub help: &'static str,
}

const FAR: isize = isize::MAX / 4;

pub const BINDINGS: &[Binding] = {
    use Action::{Back, Move, NextPage, Show, Sort, Steer, Turn};
    use KeyCode::{Char, Down, End, Enter, Esc, Home, PageDown, PageUp, Tab, Up};
    &[
        Binding {
            keys: &[(Char('p'), Steer(Control::TogglePause)), (Char(' '), Steer(Control::TogglePause))],
            label: "p space",
            help: "pause or continue the waves; repairs go on",
        },
        Binding {
            keys: &[(Char('n'), Steer(Control::NextWave))],
            label: "n",
            help: "start the next wave now; gates and a pause stay",
        },
        Binding {
            keys: &[(Char('r'), Steer(Control::Retry))],
            label: "r",
            help: "retry the nodes that failed",
        },
        Binding {
            keys: &[(Up, Move(-1)), (Char('k'), Move(-1)), (Down, Move(1)), (Char('j'), Move(1))],
            label: "↑ ↓ j k",
            help: "move",
        },
        Binding {
            keys: &[
                (PageUp, Move(-10)),
                (PageDown, Move(10)),
                (Home, Move(-FAR)),
                (Char('g'), Move(-FAR)),
                (End, Move(FAR)),
                (Char('G'), Move(FAR)),
            ],
            label: "PgUp PgDn g G",
            help: "move by ten, to the top, to the end",
        },
        Binding {
            keys: &[(Tab, NextPage), (Char('b'), Turn(Page::Backends)), (Char('e'), Turn(Page::Events))],
            label: "tab b e",
            help: "the next page; backends and servers; events",
        },
        Binding { keys: &[(Char('s'), Sort)], label: "s", help: "sort by something else" },
        Binding { keys: &[(Enter, Show(Mode::Node(0)))], label: "enter", help: "open the node's rows" },
        Binding {
            keys: &[(Char('/'), Show(Mode::Filtering))],
            label: "/",
            help: "filter the page; nodes also by zone, role or state",
        },
        Binding { keys: &[(Esc, Back)], label: "esc", help: "close, or clear the filter" },
        Binding { keys: &[(Char('?'), Show(Mode::Help))], label: "?", help: "this help" },
        Binding {
            keys: &[(Char('q'), Show(Mode::Quitting))],
            label: "q ctrl-c",
            help: "quit; nothing is undone",
        },
    ]
};

pub fn press(app: &mut App, key: KeyEvent) -> Option<Control> {
    // In raw mode Ctrl-C is a key, not a signal.
    if key.modifiers.contains(KeyModifiers::CONTROL) {
        app.stopping |= key.code == KeyCode::Char('c');
        return (key.code == KeyCode::Char('c')).then_some(Control::Interrupt);
    }
    if let Some(question) = app.questions.front() {
        let (is_sent, typed) = (edit(&mut app.typed, key.code)?, std::mem::take(&mut app.typed));
        if !is_sent {
            app.questions.pop_front();
        } else if question.wants.takes(&typed) {
            let _ = app.questions.pop_front()?.answer.send(typed);
        }
        return None;
    }
    let action = BINDINGS
        .iter()
        .flat_map(|binding| binding.keys)
        .find(|(code, _)| *code == key.code)
        .map(|(_, action)| *action);
    match (app.mode, action) {
        (Mode::Filtering, _) => {
            if !edit(&mut app.filter, key.code)? {
                app.filter.clear();
            }
            app.mode = Mode::Browsing;
        }
        (Mode::Quitting, _) if matches!(key.code, KeyCode::Char('q' | 'y')) => return quit(app),
        (Mode::Browsing, Some(Action::Show(Mode::Quitting))) if app.read_only => return quit(app),
        (Mode::Quitting | Mode::Help, _) | (Mode::Node(_), Some(Action::Back | Action::Show(_))) => {
            app.mode = Mode::Browsing
        }
        (_, Some(Action::Steer(control))) => return Some(control),
        (Mode::Node(scrolled), Some(Action::Move(by))) => {
            app.mode = Mode::Node(scrolled.saturating_add_signed(by))
        }
        (_, Some(Action::Move(by))) => app.pending_move = app.pending_move.saturating_add(by),
        (Mode::Node(_), Some(Action::Turn(_) | Action::NextPage | Action::Sort)) => {}
        (_, Some(Action::Turn(page))) => app.turn_to(if app.page == page { Page::Nodes } else { page }),
        (_, Some(Action::NextPage)) => app.turn_to(app.page.next()),
        (_, Some(Action::Sort)) => app.sort(),
        (_, Some(Action::Show(Mode::Node(_)))) if app.page != Page::Nodes => {}
        (_, Some(Action::Show(mode))) => app.mode = mode,
        (_, Some(Action::Back)) if app.filter.is_empty() && app.page != Page::Nodes => {
            app.turn_to(Page::Nodes)
        }
        (_, Some(Action::Back)) => (app.filter, app.selected, app.moved) = (String::new(), None, false),
        (_, None) => {}
    }
    None
}

fn quit(app: &mut App) -> Option<Control> {
    (app.mode, app.stopping) = (Mode::Browsing, true);
    Some(Control::Quit)
}

/// Edits a line. `Some` once it has been accepted (true) or given up (false).
fn edit(line: &mut String, key: KeyCode) -> Option<bool> {
    match key {
        KeyCode::Enter => return Some(true),
        KeyCode::Esc => return Some(false),
        KeyCode::Backspace => drop(line.pop()),
        KeyCode::Char(c) => line.push(c),
        _ => {}
    }
    None
}
