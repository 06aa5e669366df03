//! A tower layer for axum that stops a double click or a retry from running twice.

mod config;
mod lock;
mod middleware;
mod request;
mod settings;
mod store;
mod submission;

/// The version of `deadpool-redis` whose pool [`RedisStore::from_pool`] takes.
pub use deadpool_redis;

pub use self::{
    config::{Config, ConfigError},
    lock::{Lease, LeaseView, LockError, LockHolder, Locks, Released, ShutdownError},
    middleware::{
        Builder, Event, EventKind, Refusal, RefusalCode, ResponseFuture, Retryable, SubmitGuard,
        SubmitGuardLayer,
    },
    settings::{
        Anonymous, Fingerprint, IdempotencyKey, Identity, LockBy, Mode, OnDisconnect, OnDuplicate,
        OnStoreError, ReplicaAck, Route, SettingError, Source,
    },
    store::{MemoryStore, RedisOptions, RedisStore, Store, StoreError, StoreErrorKind},
    submission::{Forgotten, InvalidReference, Reference, SubmissionState},
};
