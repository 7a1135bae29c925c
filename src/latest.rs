//! A value that tasks can wait on. tokio's `watch` wakes its waiters in a random order, which would
//! keep a simulated run from being replayed.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, futures::Notified};

#[derive(Default)]
pub struct Latest<T> {
    value: Mutex<T>,
    changed: Notify,
}

/// A panic ends the process, so a poisoned lock is never seen.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Clone> Latest<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Notify::new() }
    }

    pub fn get(&self) -> T {
        lock(&self.value).clone()
    }

    pub fn edit(&self, edit: impl FnOnce(&mut T)) {
        edit(&mut lock(&self.value));
        self.changed.notify_waiters();
    }

    pub fn set(&self, value: T) {
        self.edit(|old| *old = value);
    }

    /// Resolves at the first change after this call, whenever it is first polled.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub async fn wait_for(&self, reached: impl Fn(&T) -> bool) -> T {
        loop {
            let (changed, value) = (self.changed(), self.get());
            if reached(&value) {
                return value;
            }
            changed.await;
        }
    }
}
