//! Settings as the user gave them, before defaults and checks.

use std::time::Duration;

use axum::http::StatusCode;

use super::{
    Anonymous, Fingerprint, IdempotencyKey, LockBy, Mode, OnDisconnect, OnDuplicate, OnStoreError,
    Source,
};

macro_rules! overrides {
    ($($name:ident: $type:ty,)+) => {
        /// What one level, the guard or a route, sets.
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Overrides {
            pub(crate) exclude: Vec<String>,
            $(pub(crate) $name: Option<$type>,)+
        }

        impl Overrides {
            pub(crate) const NAMES: &[&str] = &["exclude", $(stringify!($name),)+];

            /// These settings, with `base` supplying those left unset. Exclusions are not inherited.
            pub(crate) fn over(&self, base: &Self) -> Self {
                Self {
                    exclude: self.exclude.clone(),
                    $($name: self.$name.as_ref().or(base.$name.as_ref()).cloned(),)+
                }
            }
        }
    };
}

overrides! {
    mode: Mode,
    identity: Source,
    methods: Vec<String>,
    lock_by: Vec<LockBy>,
    ttl: Duration,
    status: StatusCode,
    anonymous: Anonymous,
    on_store_error: OnStoreError,
    on_disconnect: OnDisconnect,
    finish_timeout: Duration,
    on_duplicate: OnDuplicate,
    max_wait: Duration,
    remember: Duration,
    idempotency_key: IdempotencyKey,
    idempotency_from: Source,
    retention: Duration,
    retry_failed: bool,
    fingerprint: Fingerprint,
    max_request_body: usize,
    max_stored_response: usize,
    max_waiters: usize,
    max_buffered: usize,
}

/// The setters that the layer's builder and a route share, for a type with an `overrides` field.
macro_rules! setters {
    () => {
        setters! {
            /// Whether to act on duplicates or only report them. Default: act.
            mode: $crate::Mode,
            /// What tells users apart. Required.
            identity: $crate::Identity,
            /// How long a lock outlives a holder that died. Default: 10 s.
            ttl: std::time::Duration,
            /// The status of `in_flight` and `already_submitted`: 409 (default) or 429.
            status: axum::http::StatusCode,
            /// What happens to a request with no identity. Default: it passes.
            anonymous: $crate::Anonymous,
            /// What happens when the store fails. Default: the request is refused.
            on_store_error: $crate::OnStoreError,
            /// What happens to a handler whose client has gone. Default: it finishes.
            on_disconnect: $crate::OnDisconnect,
            /// How long a handler may run on after its client has gone. Default: 5 min.
            finish_timeout: std::time::Duration,
            /// What a request does when a rival holds its lock. Default: it is refused.
            on_duplicate: $crate::OnDuplicate,
            /// The longest that a duplicate waits. Default: 10 s.
            max_wait: std::time::Duration,
            /// How long after a success the same submission is still a duplicate.
            /// Default: 5 s with replay, otherwise zero.
            remember: std::time::Duration,
            /// Whether requests carry an idempotency key. Default: off.
            idempotency_key: $crate::IdempotencyKey,
            /// Where the idempotency key is. Default: the `Idempotency-Key` header.
            idempotency_from: $crate::Source,
            /// How long an idempotency key's answer is kept. Default: 24 h.
            retention: std::time::Duration,
            /// Whether an idempotency key may run again after an error, a panic or a crash.
            /// Default: no.
            retry_failed: bool,
            /// How bodies are compared. Default: byte for byte.
            fingerprint: $crate::Fingerprint,
            /// The largest request body in bytes, where the guard reads it. Default: 2 MiB.
            max_request_body: usize,
            /// The largest response body in bytes that is kept for replay. Default: 256 KiB.
            max_stored_response: usize,
            /// How many requests may wait for one lock in this process. Default: 1,000.
            max_waiters: usize,
            /// How many bytes of bodies the layer holds at once. Default: 256 MiB.
            max_buffered: usize,
        }

        /// The methods to guard, in any letter case. Default: POST, PUT, PATCH and DELETE.
        pub fn methods(mut self, methods: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
            self.overrides.methods = Some(methods.into_iter().map(|m| m.as_ref().into()).collect());
            self
        }

        /// What makes two requests rivals. Default: identity, method and path.
        pub fn lock_by(mut self, parts: impl IntoIterator<Item = impl Into<$crate::LockBy>>) -> Self {
            self.overrides.lock_by = Some(parts.into_iter().map(Into::into).collect());
            self
        }

        /// Leaves a path unguarded. It is a full path in axum's syntax, such as `/internal/{*rest}`.
        pub fn exclude(mut self, path: impl Into<String>) -> Self {
            self.overrides.exclude.push(path.into());
            self
        }
    };
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {
        $($(#[$doc])+
        pub fn $name(mut self, $name: $type) -> Self {
            self.overrides.$name = Some($name);
            self
        })+
    };
}
pub(crate) use setters;

/// Settings for the paths that match a pattern. What it leaves unset comes from the layer.
///
/// ```
/// # use submit_guard::{OnDuplicate, Route};
/// let checkout = Route::new("/checkout").on_duplicate(OnDuplicate::Replay);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    pub(crate) path: String,
    pub(crate) overrides: Overrides,
}

impl Route {
    /// `path` is a full path in axum's syntax, with the prefix of any nested router.
    /// Where several routes match, the most specific wins.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), overrides: Overrides::default() }
    }

    setters!();

    /// How errors name this route.
    pub(crate) fn section(&self) -> String {
        format!("route[{:?}]", self.path)
    }
}
