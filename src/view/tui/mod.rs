//! The live screen. It runs on a thread of its own and only reads the board, so a frozen
//! terminal cannot stall a repair.

mod app;
mod backends;
mod events;
mod fleet;
mod flows;
mod header;
mod keys;
mod layout;
mod nodes;
mod overlay;
mod scrollback;
#[cfg(test)]
mod tests;
mod theme;
mod traffic;

use std::{
    io,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

pub use app::{App, Question, Wants};
use crossterm::{event, terminal};
pub use layout::draw;
use ratatui::{Terminal, backend::CrosstermBackend};

use crate::{model::Control, view::Board};

const FRAME: Duration = Duration::from_millis(100);

static ON_SCREEN: AtomicBool = AtomicBool::new(false);

/// Gives the terminal back. Safe to call at any time, from a panic too.
pub fn leave() {
    if ON_SCREEN.swap(false, Relaxed) {
        let _ = terminal::disable_raw_mode();
        let _ = crossterm::execute!(io::stdout(), terminal::LeaveAlternateScreen, crossterm::cursor::Show);
    }
}

/// Shows the screen until `questions` is closed or the terminal goes away.
pub fn run(
    board: &Arc<Mutex<Board>>,
    mut app: App,
    questions: &mpsc::Receiver<Question>,
    steer: impl Fn(Control),
) -> io::Result<()> {
    let mut show = || {
        terminal::enable_raw_mode()?;
        ON_SCREEN.store(true, Relaxed);
        crossterm::execute!(io::stdout(), terminal::EnterAlternateScreen)?;
        // On drop a Terminal prints its errors, which panics once the terminal has hung up.
        let mut terminal = std::mem::ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?);
        loop {
            match questions.try_recv() {
                Ok(question) => app.questions.push_back(question),
                Err(mpsc::TryRecvError::Disconnected) => return Ok(()),
                Err(mpsc::TryRecvError::Empty) => {}
            }
            // The board is locked while the frame is composed, not while it is written.
            terminal.draw(|frame| {
                draw(
                    frame,
                    &mut app,
                    &board.lock().unwrap_or_else(PoisonError::into_inner),
                    jiff::Timestamp::now(),
                )
            })?;
            // Counted from here, so that the keys are read even if a frame is slow to draw.
            let next_frame = Instant::now() + FRAME;
            while let Some(left) = next_frame.checked_duration_since(Instant::now()) {
                if event::poll(left)?
                    && let Some(control) =
                        event::read()?.as_key_press_event().and_then(|key| keys::press(&mut app, key))
                {
                    steer(control);
                }
            }
        }
    };
    let shown = show();
    leave();
    shown
}
