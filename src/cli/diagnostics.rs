//! `-v` and `-vv`. Only hafleet's own lines are shown, since a library's could hold a secret.

use std::{io, sync::Arc};

use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::console::Console;

struct Remarks(Arc<Console>);

impl io::Write for Remarks {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.remark(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn show(verbosity: u8, console: Arc<Console>) {
    let level = match verbosity {
        0 => return,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(move || Remarks(console.clone()));
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("hafleet", level)).init();
}
