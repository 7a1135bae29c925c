//! A master process with its current worker and its old ones.

use std::{sync::Arc, time::Duration};

use super::{Config, Request, Surroundings, Version, Worker, show::process_row};

#[derive(Debug)]
pub struct Daemon {
    pub pid: u32,
    pub current: Worker,
    pub old: Vec<Worker>,
    started: Duration,
    reloads: u32,
    failed_reloads: u32,
}

impl Daemon {
    /// The worker gets the pid after `pid`.
    pub fn start(pid: u32, config: Arc<Config>, state_file: &str, now: Duration) -> Self {
        let current = Worker::start(pid + 1, config, state_file, now);
        Self { pid, current, old: Vec::new(), started: now, reloads: 0, failed_reloads: 0 }
    }

    pub fn reload(&mut self, pid: u32, config: Arc<Config>, state_file: &str, now: Duration) {
        let mut old = std::mem::replace(&mut self.current, Worker::start(pid, config, state_file, now));
        old.stopping = Some(now);
        self.old.push(old);
        (self.reloads, self.failed_reloads) = (self.reloads + 1, 0);
    }

    pub fn fail_reload(&mut self) {
        self.reloads += 1;
        self.failed_reloads += 1;
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.old.iter().chain([&self.current])
    }

    pub fn worker(&mut self, pid: u32) -> Option<&mut Worker> {
        self.old.iter_mut().chain([&mut self.current]).find(|worker| worker.pid == pid)
    }

    /// An old worker exits once it has no session, a connection to its admin socket included.
    pub fn advance(&mut self, around: Surroundings) {
        self.current.advance(around);
        self.old.retain_mut(|worker| {
            worker.advance(around);
            worker.listening(around.now) || !worker.sessions.is_empty()
        });
    }

    pub fn prompt(&self) -> &'static str {
        if self.failed_reloads > 0 { "master[ReloadFailed]> " } else { "master> " }
    }

    /// Appends the master socket's reply, without the empty line that ends it.
    pub fn answer(&mut self, request: &Request, now: Duration, out: &mut String) {
        match request {
            Request::Nothing | Request::Prompt | Request::Quit => {}
            Request::ShowProcesses => self.show_processes(now, out),
            Request::ToWorker(pid, request) => match self.worker(*pid) {
                Some(worker) => worker.answer(request, now, out),
                None => out.push_str(&format!("Can't find the target PID matching the prefix '@!{pid}'\n")),
            },
            _ => out.push_str("Unknown command\n"),
        }
    }

    fn show_processes(&self, now: Duration, out: &mut String) {
        let version = self.current.config.version;
        let row = |worker: &Worker, reloads| {
            process_row(worker.pid, "worker", reloads, now - worker.started, version)
        };
        let reloads = format!("{} [failed: {}]", self.reloads, self.failed_reloads);
        out.push_str("#<PID>          <type>          <reloads>       <uptime>        <version>\n");
        out.push_str(&process_row(self.pid, "master", &reloads, now - self.started, version));
        out.push_str("# workers\n");
        let listed_as_old = version == Version::V3_4 && self.failed_reloads > 0;
        out.extend((!listed_as_old).then(|| row(&self.current, "0")));
        if listed_as_old || !self.old.is_empty() {
            out.push_str("# old workers\n");
            out.extend(
                self.old.iter().chain(listed_as_old.then_some(&self.current)).map(|old| row(old, "1")),
            );
        }
    }
}
