//! The terminal or pipe. Output is written by a thread of its own and write errors are ignored,
//! so that a stuck terminal or a closed pipe neither stalls nor ends a run.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Arc, Mutex, OnceLock, PoisonError, mpsc},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use rustix::termios::{self, Termios};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{args::Global, exit::Exit, listener::Listener};
use crate::{
    model::{Control, Event, Notice, Record, Touch, text},
    transport::Operator,
    view::{
        Board,
        event::{describe, details},
        tui,
    },
};

/// Events beyond this, waiting for a reader that does not read, are dropped and counted.
const BACKLOG: usize = 200_000;

static TERMINAL_MODES: OnceLock<Termios> = OnceLock::new();

/// How long output that nobody reads may keep a process that is to end.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Undoes the live screen and a passphrase prompt that was left with echo off, and prints `message`.
pub fn last_words(message: String) {
    let (done, finished) = mpsc::channel();
    std::thread::spawn(move || {
        tui::leave();
        if let Some(modes) = TERMINAL_MODES.get() {
            let _ = termios::tcsetattr(io::stdin(), termios::OptionalActions::Now, modes);
        }
        let _ = io::stderr().write_all(message.as_bytes());
        done.send(())
    });
    let _ = finished.recv_timeout(LAST_WORDS);
}

pub fn abort(message: &str, exit: Exit) -> ! {
    last_words(format!("hafleet: {message}\n"));
    std::process::exit(exit as i32)
}

enum Job {
    Out(String),
    Err(String),
    Flush(oneshot::Sender<()>),
}

struct Screen {
    questions: mpsc::Sender<tui::Question>,
    closed: oneshot::Receiver<()>,
    /// Summaries, for the scrollback.
    kept: Vec<String>,
}

#[derive(Default)]
struct State {
    screen: Option<Screen>,
    dropped: usize,
}

pub struct Console {
    pub json: bool,
    plain: bool,
    /// Whether events are the command's output, or only remarks beside it.
    streams: bool,
    outlet: Box<dyn Fn(Job) + Send + Sync>,
    waiting: Arc<std::sync::atomic::AtomicUsize>,
    state: Mutex<State>,
    pub listener: OnceLock<Listener>,
    pub neighbours: super::neighbours::Neighbours,
    asking: tokio::sync::Mutex<()>,
    /// The process has been told to end.
    stop: CancellationToken,
}

/// Runs blocking terminal input on a thread that exiting does not wait for.
async fn on_thread<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (result, answer) = oneshot::channel();
    std::thread::spawn(move || result.send(read()).ok());
    answer.await.ok()
}

impl Console {
    pub fn new(global: &Global, streams: bool, stop: CancellationToken) -> Arc<Self> {
        use std::sync::atomic::Ordering::Relaxed;
        let (jobs, queue) = mpsc::channel();
        let waiting = Arc::<std::sync::atomic::AtomicUsize>::default();
        let counter = waiting.clone();
        std::thread::spawn(move || {
            for job in queue {
                let _ = match job {
                    Job::Out(text) => {
                        io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()).ok()
                    }
                    Job::Err(text) => io::stderr().write_all(text.as_bytes()).ok(),
                    Job::Flush(done) => done.send(()).ok(),
                };
                counter.fetch_sub(1, Relaxed);
            }
        });
        let queued = waiting.clone();
        let outlet = move |job| {
            queued.fetch_add(1, Relaxed);
            let _ = jobs.send(job);
        };
        Arc::new(Self { waiting, stop, ..Self::with_outlet(global, streams, outlet) })
    }

    /// A console with no terminal and no thread, and a way to get what it has printed.
    #[cfg(any(test, feature = "sim"))]
    pub fn captured(global: &Global, streams: bool) -> (Arc<Self>, impl FnOnce() -> String + use<>) {
        let (lines, printed) = mpsc::channel();
        let outlet = move |job| match job {
            Job::Out(text) | Job::Err(text) => drop(lines.send(text)),
            Job::Flush(done) => drop(done.send(())),
        };
        let console = Self { plain: true, ..Self::with_outlet(global, streams, outlet) };
        (Arc::new(console), move || printed.try_iter().collect())
    }

    fn with_outlet(global: &Global, streams: bool, outlet: impl Fn(Job) + Send + Sync + 'static) -> Self {
        Self {
            json: global.json,
            plain: global.plain || global.verbose > 0,
            streams,
            outlet: Box::new(outlet),
            waiting: Arc::default(),
            state: Mutex::default(),
            listener: OnceLock::new(),
            neighbours: Default::default(),
            asking: ().into(),
            stop: CancellationToken::new(),
        }
    }

    fn send(&self, job: Job) {
        (self.outlet)(match job {
            Job::Out(text) => Job::Out(text::without_passwords(text)),
            Job::Err(text) => Job::Err(text::without_passwords(text)),
            flush @ Job::Flush(_) => flush,
        });
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn catch_up(&self) {
        self.listener.get().inspect(|listener| listener.catch_up(self));
    }

    /// With all that the engine has published so far. `None` before the engine is wired.
    pub fn board(&self) -> Option<&Arc<Mutex<Board>>> {
        self.catch_up();
        self.listener.get().map(|listener| &listener.board)
    }

    pub fn out(&self, text: String) {
        self.catch_up();
        self.send(Job::Out(text));
    }

    /// Lines for the operator beside the output. They are cleaned here.
    pub fn remark(&self, text: &str) {
        self.catch_up();
        self.send(Job::Err(text.lines().map(|line| text::clean(line) + "\n").collect()));
    }

    /// The result of a read: as JSON if that was asked for, else as `text`.
    pub fn answer(&self, document: &impl Serialize, text: impl FnOnce() -> String) {
        self.out(if self.json { json_line(document) } else { text() });
    }

    /// Waits for the reader, but only briefly once the process has been told to end.
    async fn unless_stuck(&self, written: oneshot::Receiver<()>) {
        let told_to_end = async {
            self.stop.cancelled().await;
            tokio::time::sleep(LAST_WORDS).await;
        };
        tokio::select! { biased; _ = written => {}, () = told_to_end => {} }
    }

    pub async fn flush(&self) {
        self.catch_up();
        let dropped = std::mem::take(&mut self.state().dropped);
        if dropped > 0 {
            self.remark(&format!(
                "hafleet: {dropped} events were not shown because nothing read them; the journal has them"
            ));
        }
        let (done, flushed) = oneshot::channel();
        self.send(Job::Flush(done));
        self.unless_stuck(flushed).await;
    }

    pub fn event(&self, notice: &Notice) {
        let mut state = self.state();
        if self.waiting.load(std::sync::atomic::Ordering::Relaxed) > BACKLOG {
            state.dropped += 1;
            return;
        }
        let event = &notice.record.event;
        if self.json && self.streams {
            let lines = crate::view::json::lines(notice.change.as_ref(), &notice.record);
            return lines.iter().for_each(|line| self.send(Job::Out(json_line(line))));
        }
        let Some((_, line)) = describe(event) else { return };
        let mut lines = format!("{} {line}\n", notice.record.at.strftime("%H:%M:%S"));
        if let Event::Ended(summary) = event {
            lines.extend(details(summary).iter().map(|detail| format!("  {detail}\n")));
        }
        match &mut state.screen {
            Some(screen) => screen.kept.extend(matches!(event, Event::Ended(_)).then_some(lines)),
            None if self.streams => self.send(Job::Out(lines)),
            None => self.send(Job::Err(line + "\n")),
        }
    }

    pub fn has_screen(&self) -> bool {
        let capable = std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        !self.json && !self.plain && capable && io::stdout().is_terminal() && io::stdin().is_terminal()
    }

    /// Starts the live screen, if there is a terminal for it. Returns whether there is.
    pub async fn open_screen(&self, read_only: bool, steer: impl Fn(Control) + Send + 'static) -> bool {
        let Some(board) = self.board().filter(|_| self.has_screen()).cloned() else { return false };
        self.flush().await;
        let ((questions, asked), (done, closed)) = (mpsc::channel(), oneshot::channel());
        let app = tui::App::new(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()), read_only);
        self.state().screen = Some(Screen { questions, closed, kept: Vec::new() });
        // If the terminal goes away the run goes on without it.
        std::thread::spawn(move || {
            if tui::run(&board, app, &asked, &steer).is_err() {
                steer(Control::TerminalLost);
            }
            done.send(())
        });
        true
    }

    pub async fn close_screen(&self) {
        self.catch_up();
        let Some(Screen { questions, closed, kept }) = self.state().screen.take() else { return };
        drop(questions);
        self.unless_stuck(closed).await;
        kept.into_iter().for_each(|lines| self.out(lines));
    }

    /// `None` if the live screen is not open.
    fn ask_on_screen(&self, text: &str, wants: tui::Wants) -> Option<oneshot::Receiver<String>> {
        let (answer, answered) = oneshot::channel();
        // If the screen has gone, so has the answer's sender.
        let _ =
            self.state().screen.as_ref()?.questions.send(tui::Question { text: text.into(), wants, answer });
        Some(answered)
    }

    /// A line that the operator types; `None` without a terminal.
    pub async fn prompt(&self, question: String, answers: &[&str]) -> Option<String> {
        let wants = tui::Wants::OneOf(answers.iter().map(ToString::to_string).collect());
        if let Some(answered) = self.ask_on_screen(&question, wants) {
            return answered.await.ok();
        }
        self.catch_up();
        if !io::stdin().is_terminal() {
            return None;
        }
        self.send(Job::Err(question));
        self.flush().await;
        Some(on_thread(|| io::stdin().lines().next()).await?.and_then(Result::ok).unwrap_or_default())
    }
}

pub fn json_line(document: &impl Serialize) -> String {
    serde_json::to_string(document).expect("documents hold only text keys") + "\n"
}

pub fn json_error(exit: Exit, message: &str) -> String {
    json_line(&serde_json::json!({"event": "error", "exit": exit as u8, "message": message}))
}

impl Operator for Console {
    fn touch(&self, touch: Option<Touch>) {
        if let Some(board) = self.board() {
            board.lock().unwrap_or_else(PoisonError::into_inner).touch = touch;
        }
        if let Some(touch) = touch {
            self.note(touch.to_string());
        }
    }

    fn note(&self, text: String) {
        self.catch_up();
        let event = Event::Progress { node: None, text };
        self.event(&Notice { change: None, record: Record { at: jiff::Timestamp::now(), event } });
    }

    fn lend_terminal(&self) -> bool {
        if let Ok(modes) = termios::tcgetattr(io::stdin()) {
            TERMINAL_MODES.get_or_init(|| modes);
        }
        self.state().screen.is_none()
    }

    fn ask(&self, text: String) -> BoxFuture<'_, Option<String>> {
        async move {
            let _one_at_a_time = self.asking.lock().await;
            if let Some(answered) = self.ask_on_screen(&text, tui::Wants::Secret) {
                return answered.await.ok();
            }
            let modes = termios::tcgetattr(io::stdin()).ok()?;
            TERMINAL_MODES.get_or_init(|| modes);
            self.flush().await;
            on_thread(move || rpassword::prompt_password(text::clean(&text))).await?.ok()
        }
        .boxed()
    }
}
