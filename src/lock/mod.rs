//! One lock for the guard and for users: asking for it, waiting for it, and holding it.

mod acquire;
mod error;
mod guard;
mod lease;
mod locks;
mod queue;
mod request;

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use self::queue::Queues;
pub use self::{
    error::{LockError, RunError, ShutdownError},
    lease::{Lease, Released},
    locks::{LockHolder, Locks},
};
pub(crate) use self::{
    guard::LockGuard,
    queue::Position,
    request::{LockRequest, NotAcquired, Patience, WaitPolicy},
};
use crate::store::Backend;

/// All of one instance's dealings with the locks in a store.
/// Aligned away from its `Arc`'s counts, which every request writes to.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Locker {
    pub(crate) store: Arc<dyn Backend>,
    queues: Queues,
}

impl Locker {
    pub(crate) fn new(store: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { store, queues: Queues::default() })
    }

    /// Waits until no lock is held or sought, and every release has reached the store.
    pub(crate) async fn drain(&self, patience: Duration) -> Result<(), ShutdownError> {
        let started = Instant::now();
        loop {
            match (self.queues.len(), self.store.backlog()) {
                (0, 0) => return Ok(()),
                (locks, operations) if started.elapsed() >= patience => {
                    return Err(ShutdownError { locks, operations });
                }
                _ => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    }
}
