use std::fmt;

use crate::store::StoreError;

/// Why a lock was not taken, or not kept.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// Someone else holds the lock, or is ahead in the queue for it.
    #[error("the lock is held by someone else")]
    Contended,
    /// The lock did not come in the time allowed.
    #[error("timed out waiting for the lock")]
    TimedOut,
    /// The lease was lost while the work ran, so another holder may have overlapped with it.
    #[error("the lease was lost before the work ended")]
    Lost,
    /// The store failed. This says nothing of whether the lock is free.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Why [`Locks::run`](crate::Locks::run) did not end well. `?` turns it into a [`LockError`].
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub enum RunError<T> {
    /// The work did not start.
    #[error(transparent)]
    NotStarted(LockError),
    /// The work ran to its end and gave this output, but another holder may have overlapped with it.
    #[error("{}", LockError::Lost)]
    Lost(T),
}

impl<T> From<RunError<T>> for LockError {
    fn from(error: RunError<T>) -> Self {
        match error {
            RunError::NotStarted(error) => error,
            RunError::Lost(_) => Self::Lost,
        }
    }
}

impl<T> fmt::Debug for RunError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotStarted(error) => f.debug_tuple("NotStarted").field(error).finish(),
            Self::Lost(_) => f.debug_tuple("Lost").finish_non_exhaustive(),
        }
    }
}

/// The deadline of a shutdown passed with work left. What is left goes on while the process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "at the deadline, {locks} locks were in use and {operations} store operations were pending"
)]
#[non_exhaustive]
pub struct ShutdownError {
    /// Locks still held or waited for in this process.
    pub locks: usize,
    /// Releases and other operations that the store has not acknowledged.
    pub operations: usize,
}
