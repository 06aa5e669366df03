//! A few atomic steps on locks and records. What they mean is decided above this module.

mod error;
mod memory;
mod name;
mod op;
mod pending;
mod redis;
mod wakeups;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::join_all;

pub use self::{
    error::{StoreError, StoreErrorKind},
    memory::MemoryStore,
    redis::{RedisOptions, RedisStore},
};
pub(crate) use self::{
    name::{Digest, Hasher, Key, Name, Token},
    op::{Acquire, Holder, Op, Probe, Release, Reply, Settle, Waiting},
    pending::Pending,
    wakeups::{Wakeups, Watch},
};

/// Where locks and records are kept: a [`RedisStore`] or a [`MemoryStore`]. The trait is sealed.
pub trait Store: sealed::Sealed {}

pub(crate) trait Backend: fmt::Debug + Send + Sync {
    /// Starts `op`. It goes ahead whether or not the result is awaited. Operations on one lock
    /// normally take effect in the order they were submitted.
    fn submit(&self, op: Op) -> Pending;

    fn wakeups(&self) -> &Wakeups;

    /// Asks for releases to be announced to [`Self::wakeups`], and says whether they are by now.
    fn listen(&self) -> bool;

    /// The deadline of one operation.
    fn timeout(&self) -> Duration;

    /// How many operations have yet to take effect.
    fn backlog(&self) -> usize;

    /// One tag on each shard.
    fn shard_tags(&self) -> Vec<u16> {
        vec![0]
    }
}

pub(crate) fn backend_of(store: impl Store) -> Arc<dyn Backend> {
    store.into_backend().0
}

/// Takes, renews and releases a throwaway lock on each shard.
pub(crate) async fn check_shards(store: &dyn Backend) -> Vec<Result<(), StoreError>> {
    let check = |tag| async move {
        let token = Token::unique();
        let (lock, ttl) = (Name { tag, id: token.0 }, store.timeout() * 3);
        let acquire = Acquire::new(lock, token, ttl);
        let release = acquire.undo();
        store.submit(Op::Acquire(acquire)).await?;
        let renewed = store.submit(Op::Renew { lock, token, ttl }).await;
        store.submit(Op::Release(release)).await.and(renewed).map(drop)
    };
    join_all(store.shard_tags().into_iter().map(check)).await
}

mod sealed {
    #[derive(Debug)]
    pub struct Erased(pub(super) std::sync::Arc<dyn super::Backend>);

    pub trait Sealed {
        fn into_backend(self) -> Erased;
    }
}
