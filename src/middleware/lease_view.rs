//! What a guard leaves in a request, for its handler and for any guard further in.

use std::{
    fmt,
    future::pending,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio_util::sync::CancellationToken;

use crate::{store::LeaseState, submission::Submission};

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
pub struct LeaseView(pub(super) Option<Arc<Scope>>);

/// One guard's part in a request.
pub(super) struct Scope {
    pub(super) outer: LeaseView,
    submission: Submission,
    /// Two with `replay`, and none if the request runs unguarded.
    leases: [Option<Arc<LeaseState>>; 2],
    /// Made only once a guard asks for it.
    client_gone: OnceLock<CancellationToken>,
    is_held_up: AtomicBool,
}

impl Scope {
    pub(super) fn new(
        outer: LeaseView,
        submission: Submission,
        leases: [Option<Arc<LeaseState>>; 2],
    ) -> Arc<Self> {
        Arc::new(Self {
            outer,
            submission,
            leases,
            client_gone: OnceLock::new(),
            is_held_up: false.into(),
        })
    }

    /// A guard that finishes without its client hides that from those further in, so it says so here.
    pub(super) fn client_gone(&self) -> &CancellationToken {
        self.client_gone.get_or_init(|| {
            self.outer
                .client_gone()
                .map_or_else(CancellationToken::new, CancellationToken::child_token)
        })
    }

    /// Whether a guard further in has yet to let the request through to its handler.
    pub(super) fn is_held_up(&self) -> bool {
        self.is_held_up.load(Ordering::Relaxed)
    }
}

impl LeaseView {
    /// Whether the request is guarded across instances right now.
    pub fn is_held(&self) -> bool {
        self.leases().next().is_some() && self.leases().all(LeaseState::is_held)
    }

    /// Whether a lock was taken over, evicted, or not renewed within its TTL by the local clock.
    /// From then on a duplicate may be running elsewhere.
    pub fn is_lost(&self) -> bool {
        self.leases().any(LeaseState::is_lost)
    }

    /// Completes when a lock is lost, and never if none is.
    pub async fn lost(&self) {
        let mut losses: FuturesUnordered<_> = self.leases().map(LeaseState::lost).collect();
        if losses.next().await.is_none() {
            pending().await
        }
    }

    pub(super) fn submissions(&self) -> impl Iterator<Item = Submission> + Clone {
        self.scopes().map(|scope| scope.submission)
    }

    pub(super) fn client_gone(&self) -> Option<&CancellationToken> {
        self.0.as_deref().map(Scope::client_gone)
    }

    pub(super) fn set_held_up(&self, is_held_up: bool) {
        self.scopes().for_each(|scope| scope.is_held_up.store(is_held_up, Ordering::Relaxed));
    }

    fn scopes(&self) -> impl Iterator<Item = &Scope> + Clone {
        std::iter::successors(self.0.as_deref(), |scope| scope.outer.0.as_deref())
    }

    fn leases(&self) -> impl Iterator<Item = &LeaseState> {
        self.scopes().flat_map(|scope| &scope.leases).filter_map(Option::as_deref)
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
