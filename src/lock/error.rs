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

/// The deadline of a shutdown passed with work left. What is left goes on while the runtime does.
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
