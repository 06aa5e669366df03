//! One lock for the guard and for users: leases, their renewal, and rivals in this process.

mod error;
mod front;
mod hold;
mod lease;
mod line;
mod locks;
mod renewer;
mod tenure;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

pub(crate) use self::hold::Hold;
pub use self::{
    error::{LockError, ShutdownError},
    lease::{Lease, LeaseView, Released},
    locks::{LockHolder, Locks},
};
use self::{
    front::Front,
    line::{Entry, Lines},
    renewer::Renewer,
};
use crate::store::{Acquire, Backend, StoreError};

/// A request for a lock.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) acquire: Acquire,
    pub(crate) manner: Manner,
    /// `None` waits without end.
    pub(crate) deadline: Option<Instant>,
    pub(crate) max_waiters: usize,
}

/// How a claim takes bad news.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Manner {
    pub(crate) waits_for: WaitsFor,
    /// If the store fails, hold the lock in this process alone.
    pub(crate) survives_outage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitsFor {
    Nobody,
    /// A holder with the same note.
    Twin,
    Anyone,
}

impl WaitsFor {
    fn includes(self, own_note: &Bytes, holder_note: &Bytes) -> bool {
        self == Self::Anyone || (self == Self::Twin && own_note == holder_note)
    }
}

/// Why a claim did not end in a hold.
#[derive(Clone, Debug)]
pub(crate) enum Miss {
    /// With the holder's note.
    Busy(Bytes),
    TimedOut,
    TooManyWaiters,
    /// The record that stopped the claim, or the answer of the holder that it waited on.
    Found(Bytes),
    /// The holder that it waited on lost the lock and left no answer.
    Vanished,
    Store(StoreError),
}

/// All of one instance's dealings with the locks in a store.
/// Aligned away from its `Arc`'s counts, which every request writes to.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Locker {
    store: Arc<dyn Backend>,
    lines: Lines,
    renewer: Renewer,
}

impl Locker {
    pub(crate) fn new(store: Arc<dyn Backend>) -> Arc<Self> {
        let locker = Arc::new(Self { store, lines: Lines::new(), renewer: Renewer::new() });
        Renewer::start(&locker);
        locker
    }

    pub(crate) fn store(&self) -> &dyn Backend {
        &*self.store
    }

    /// Takes a lock. Dropping the future at any point leaves nothing behind.
    pub(crate) async fn acquire(self: &Arc<Self>, claim: &mut Claim) -> Result<Hold, Miss> {
        let mut front = {
            let turn = match Lines::enter(self, claim)? {
                Entry::First(turn) => turn,
                Entry::Behind(place) => Box::pin(place.wait(claim.deadline)).await?,
            };
            Front::new(turn, claim)
        };
        front.take_lock().await
    }

    /// Waits until no lock is held or sought, and every release has reached the store.
    pub(crate) async fn drain(&self, patience: Duration) -> Result<(), ShutdownError> {
        let started = Instant::now();
        loop {
            match (self.lines.len(), self.store.backlog()) {
                (0, 0) => return Ok(()),
                (locks, operations) if started.elapsed() >= patience => {
                    return Err(ShutdownError { locks, operations });
                }
                _ => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    }
}
