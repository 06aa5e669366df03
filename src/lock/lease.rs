//! What users see of a lock that they, or the guard for them, hold.

use std::{fmt, future::pending, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use smallvec::SmallVec;

use super::{Hold, tenure::Tenure};
use crate::store::{Name, StoreError};

/// A held lock from [`Locks`](crate::Locks). It renews itself until it is released or dropped.
///
/// A clone is the same hold, which is how to re-enter a lock. The lock is freed with the last clone.
#[derive(Clone)]
#[must_use = "dropping a lease releases its lock"]
pub struct Lease {
    hold: Arc<Hold>,
    tenure: Arc<Tenure>,
}

/// What a release found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Released {
    /// The lock was held from first to last, and is now free.
    Held,
    /// The lease had been lost, so another holder may have overlapped. A release that had to be
    /// sent twice can also end this way.
    Lost,
    /// Other clones of the lease still hold the lock.
    Shared,
}

impl Lease {
    pub(super) fn new(hold: Hold) -> Option<Self> {
        Some(Self { tenure: Arc::clone(hold.tenure()?), hold: Arc::new(hold) })
    }

    /// A number greater than that of every earlier holder of this name.
    ///
    /// Send it with each write, and have the resource refuse a number lower than one it has seen.
    /// That stops a holder that was paused past its TTL. It fits a signed 64-bit column.
    pub fn fencing_token(&self) -> u64 {
        self.tenure.fence
    }

    /// Whether the lock was taken over, evicted, or not renewed within its TTL by the local clock.
    pub fn is_lost(&self) -> bool {
        self.tenure.is_lost()
    }

    /// Completes when the lease is lost.
    pub async fn lost(&self) {
        self.tenure.lost().await;
    }

    /// Releases the lock, and waits for the store to acknowledge it. Dropping does not wait.
    ///
    /// # Errors
    /// If the store failed. The release is still delivered when the store is back.
    pub async fn release(self) -> Result<Released, StoreError> {
        match Arc::into_inner(self.hold) {
            Some(hold) => hold.release().await,
            None if self.tenure.is_lost() => Ok(Released::Lost),
            None => Ok(Released::Shared),
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("fencing_token", &self.fencing_token())
            .field("is_lost", &self.is_lost())
            .finish()
    }
}

/// A handler's read-only view of the locks that the guard holds for its request.
///
/// It is an axum extractor that never fails. On an unguarded request it is neither held nor lost.
///
/// ```
/// use axum::http::StatusCode;
/// use submit_guard::LeaseView;
///
/// async fn pay(lease: LeaseView) -> StatusCode {
///     // ... prepare the payment ...
///     if lease.is_lost() {
///         return StatusCode::SERVICE_UNAVAILABLE;
///     }
///     // ... commit it ...
///     StatusCode::CREATED
/// }
/// ```
#[derive(Clone, Default)]
pub struct LeaseView {
    /// More than one with `replay`, and with stacked guards.
    pub(super) tenures: SmallVec<[Arc<Tenure>; 2]>,
}

impl LeaseView {
    /// Whether the request is guarded across instances right now.
    pub fn is_held(&self) -> bool {
        !self.tenures.is_empty() && self.tenures.iter().all(|tenure| tenure.is_held())
    }

    /// Whether a lock was taken over, evicted, or not renewed within its TTL by the local clock.
    /// From then on a duplicate may be running elsewhere.
    pub fn is_lost(&self) -> bool {
        self.tenures.iter().any(|tenure| tenure.is_lost())
    }

    /// Completes when a lock is lost, and never if none is.
    pub async fn lost(&self) {
        let mut losses: FuturesUnordered<_> =
            self.tenures.iter().map(|tenure| tenure.lost()).collect();
        if losses.next().await.is_none() {
            pending().await
        }
    }

    pub(crate) fn covers(&self, lock: Name) -> bool {
        self.tenures.iter().any(|tenure| tenure.lock == lock)
    }
}

impl fmt::Debug for LeaseView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LeaseView")
            .field("is_held", &self.is_held())
            .field("is_lost", &self.is_lost())
            .finish()
    }
}
