//! How a lock is asked for, and the ways not to get it.

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::store::{Acquire, StoreError};

#[derive(Debug)]
pub(crate) struct LockRequest {
    pub(crate) acquire: Acquire,
    pub(crate) wait: WaitPolicy,
    pub(crate) patience: Patience,
    pub(crate) max_waiters: usize,
    /// If the store fails, hold the lock in this process alone.
    pub(crate) survives_outage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitPolicy {
    Never,
    /// For a holder with the same note.
    ForTwin,
    ForAnyone,
}

impl WaitPolicy {
    pub(super) fn waits_for(self, holder_note: &Bytes, own_note: &Bytes) -> bool {
        self == Self::ForAnyone || (self == Self::ForTwin && own_note == holder_note)
    }
}

/// How long to wait for a holder. Until one has been met it does not apply, since a silent store
/// is an outage and not a long wait. The default has no end.
#[derive(Clone, Debug, Default)]
pub(crate) struct Patience {
    pub(crate) deadline: Option<Instant>,
    /// Ends the wait early.
    pub(crate) cancel: Option<CancellationToken>,
}

impl Patience {
    /// `future` is not started once the patience has run out.
    pub(super) async fn allow<T>(&self, future: impl Future<Output = T>) -> Result<T, NotAcquired> {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(NotAcquired::TimedOut);
        }
        tokio::select! {
            biased;
            Some(()) = OptionFuture::from(self.cancel.as_ref().map(|it| it.cancelled())) => {}
            output = future => return Ok(output),
            Some(()) = OptionFuture::from(self.deadline.map(sleep_until)) => {}
        }
        Err(NotAcquired::TimedOut)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum NotAcquired {
    /// With the holder's note.
    Busy(Bytes),
    TimedOut,
    TooManyWaiters,
    /// The record that stopped it, or the answer of the holder that it waited on.
    Found(Bytes),
    /// The holder that it waited on lost the lock and left no answer.
    Vanished,
    Store(StoreError),
}
