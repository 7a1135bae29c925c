//! Where a backend's requests go, and what becomes of them.

use std::time::Duration;

use super::{config::Balance, origin::Origins, server::Server};
use crate::latest::lock;

const COOKIE_EVERY: u64 = 10;

/// A backend's counters.
#[derive(Debug, Clone, Copy, Default)]
pub struct Answers {
    pub requests: u64,
    /// A machine's own, and HAProxy's 503 for a machine that refuses or for no server at all.
    pub errors: u64,
}

impl Answers {
    pub fn balance(
        &mut self,
        balance: Balance,
        servers: &mut [Server],
        mut requests: u64,
        origins: &Origins,
        now: Duration,
    ) {
        let with_cookie = (self.requests + requests) / COOKIE_EVERY - self.requests / COOKIE_EVERY;
        self.requests += requests;
        let sticks = |first: &&mut Server| match balance {
            Balance::Cookie => first.reachable(),
            Balance::Persist => first.origin.is_some() && !first.dormant,
            _ => false,
        };
        if let Some(first) = servers.first_mut().filter(sticks) {
            self.errors += first.serve(with_cookie, origins, now);
            requests -= with_cookie;
        }
        let backups = !servers.iter().any(|server| server.usable() && !server.line.backup);
        let most = if backups || balance == Balance::First { 1 } else { usize::MAX };
        let chosen = Vec::from_iter(
            servers.iter_mut().filter(|it| it.usable() && it.line.backup == backups).take(most),
        );
        let total: u64 = chosen.iter().map(|server| u64::from(server.weight)).sum();
        if chosen.is_empty() {
            self.errors += requests;
        }
        for server in chosen {
            let owed = server.credit + requests * u64::from(server.weight);
            server.credit = owed % total;
            self.errors += server.serve(owed / total, origins, now);
        }
    }
}

impl Server {
    /// Returns how many of the requests fail.
    fn serve(&mut self, requests: u64, origins: &Origins, now: Duration) -> u64 {
        self.total_sessions += requests;
        self.in_maint.iter_mut().for_each(|(_, had)| *had += requests);
        self.last_session = if requests > 0 { Some(now) } else { self.last_session };
        match self.origin.filter(|origin| !origins.dead.contains(origin)) {
            None => self.refused += requests,
            Some(origin) if origins.bad.contains(&origin) => self.answered_500 += requests,
            Some(_) => {
                let failed = origins
                    .noise
                    .as_ref()
                    .map_or(0, |noise| (0..requests).filter(|_| lock(noise).u8(..100) == 0).count() as u64);
                self.answered_500 += failed;
                return failed;
            }
        }
        requests
    }
}
