//! The one queue for the agent's signatures. A hardware key signs one thing at a time, and a
//! missed touch is asked for again: it never skips a host.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, Semaphore, SemaphorePermit, watch},
    time::Instant,
};

use crate::{model::Touch, transport::Operator};

/// Connections that may be open ahead of a slow key.
const AHEAD: usize = 4;
const TRIES: u32 = 5;
/// No hardware key signs this quickly.
const SOFTWARE: Duration = Duration::from_millis(40);
const NOTICEABLE: Duration = Duration::from_millis(300);
const LONGEST_TRY: Duration = Duration::from_secs(25);
/// With nobody to ask, how long the other hosts fail at once instead of wearing the key out.
const REST: Duration = Duration::from_secs(30);

pub struct Queue {
    operator: Arc<dyn Operator>,
    /// Held while signing; says since when the key has been refusing.
    stalled: Mutex<Option<Instant>>,
    fast: watch::Sender<bool>,
    ahead: Semaphore,
    given: AtomicUsize,
    logins: AtomicUsize,
}

pub enum Unsigned {
    /// The key refused every try.
    Stalled,
    /// The connection has waited too long to be worth a touch.
    Late,
}

pub struct Expected<'a>(&'a Queue);

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        self.0.logins.fetch_sub(1, Relaxed);
    }
}

/// Takes the reminder to touch away, also when the login is given up.
struct Reminder<'a>(&'a dyn Operator);

impl Drop for Reminder<'_> {
    fn drop(&mut self) {
        self.0.touch(None);
    }
}

impl Queue {
    pub fn new(operator: Arc<dyn Operator>) -> Self {
        Self {
            operator,
            stalled: Mutex::default(),
            fast: watch::Sender::new(false),
            ahead: Semaphore::new(AHEAD),
            given: AtomicUsize::new(0),
            logins: AtomicUsize::new(0),
        }
    }

    pub fn given(&self) -> usize {
        self.given.load(Relaxed)
    }

    /// Counts a login towards "12 of 24" until the guard is dropped.
    pub fn expect_login(&self) -> Expected<'_> {
        self.logins.fetch_add(1, Relaxed);
        Expected(self)
    }

    /// Logins are not waiting on a slow key, so there is no reason to hold them back.
    pub fn set_fast(&self, fast: bool) {
        self.fast.send_if_modified(|was| std::mem::replace(was, fast) != fast);
    }

    /// Waits until a connection that needs the agent may be opened.
    pub async fn admit(&self, needs_agent: bool) -> Option<SemaphorePermit<'_>> {
        let mut fast = self.fast.subscribe();
        tokio::select! {
            biased;
            _ = fast.wait_for(|fast| *fast || !needs_agent) => None,
            place = self.ahead.acquire() => place.ok(),
        }
    }

    /// Runs `request` against the agent when its turn comes, until it succeeds. `alone` says
    /// that this signature serves all the logins that are waiting.
    pub async fn sign<T, F>(
        &self,
        deadline: Instant,
        alone: bool,
        request: impl Fn() -> F,
    ) -> Result<T, Unsigned>
    where
        F: Future<Output = Result<T, russh::keys::Error>>,
    {
        let mut stalled =
            tokio::time::timeout_at(deadline, self.stalled.lock()).await.map_err(|_| Unsigned::Late)?;
        let _reminder = Reminder(&*self.operator);
        for missed in 0..TRIES {
            if stalled.is_some() || Instant::now() > deadline {
                break;
            }
            let given = self.given();
            let of = given + if alone { 1 } else { self.logins.load(Relaxed).max(1) };
            let started = Instant::now();
            let remind = async {
                tokio::time::sleep(if missed == 0 { NOTICEABLE } else { Duration::ZERO }).await;
                self.set_fast(false);
                self.operator.touch(Some(Touch { number: given + 1, of, missed }));
                tokio::time::sleep(LONGEST_TRY).await;
            };
            let signed = tokio::select! {
                biased;
                () = remind => None,
                signed = request() => signed.ok(),
            };
            if let Some(signature) = signed {
                self.set_fast(missed == 0 && started.elapsed() < SOFTWARE);
                self.given.fetch_add(1, Relaxed);
                return Ok(signature);
            }
            tokio::time::sleep_until(started + NOTICEABLE).await;
        }
        self.set_fast(false);
        stalled.get_or_insert_with(Instant::now);
        Err(Unsigned::Stalled)
    }

    /// After a stall, waits for the operator; one answer serves every host.
    pub async fn recover(&self) -> Result<(), String> {
        let mut stalled = self.stalled.lock().await;
        let question = "The key has not signed. Check that it is plugged in, then press Enter: ";
        if stalled.is_some_and(|since| since.elapsed() < REST)
            && self.operator.ask(question.into()).await.is_none()
        {
            return Err(format!(
                "the agent refused to sign {TRIES} times; was the key touched, and is it plugged in? A key that `ssh-add -h` has bound signs no session certificate, and no login of another user"
            ));
        }
        *stalled = None;
        Ok(())
    }
}
