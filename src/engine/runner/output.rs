//! Shows what a roll's command prints. It may hold secrets, so none of it is recorded.

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::{
    events::EventSink,
    model::{Target, text},
};

const LONGEST_LINE: usize = 2000;
/// A command may print this many lines, and `LINES_A_SECOND` more as time goes by. Of the rest only the last are shown.
const FIRST_LINES: u64 = 2000;
const LINES_A_SECOND: u64 = 100;
const LAST_LINES: usize = 50;

pub struct Output<'a> {
    sink: &'a EventSink,
    of: &'a Target,
    began: Instant,
    line: Vec<u8>,
    shown: u64,
    held_back: VecDeque<Vec<u8>>,
    dropped: usize,
}

impl<'a> Output<'a> {
    pub fn new(sink: &'a EventSink, of: &'a Target) -> Self {
        Self {
            sink,
            of,
            began: Instant::now(),
            line: Vec::new(),
            shown: 0,
            held_back: VecDeque::new(),
            dropped: 0,
        }
    }

    pub fn print(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part.iter().take(LONGEST_LINE - self.line.len()));
            if part.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        self.held_back.push_back(std::mem::take(&mut self.line));
        if self.shown < FIRST_LINES + LINES_A_SECOND * self.began.elapsed().as_secs() {
            self.show();
        } else if self.held_back.len() > LAST_LINES {
            self.held_back.pop_front();
            self.dropped += 1;
        }
    }

    fn show(&mut self) {
        let dropped = Some(std::mem::take(&mut self.dropped)).filter(|it| *it > 0);
        let gap = dropped.map(|lines| format!("[{} not shown]", text::count(lines, "line")));
        for line in gap
            .into_iter()
            .chain(self.held_back.drain(..).map(|line| String::from_utf8_lossy(&line).into_owned()))
        {
            self.shown += 1;
            self.sink.progress(None, format!("{} | {}", self.of, text::clean(line.trim_end())));
        }
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        self.held_back.extend(Some(std::mem::take(&mut self.line)).filter(|line| !line.is_empty()));
        self.show();
    }
}
