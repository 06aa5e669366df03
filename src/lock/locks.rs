//! Named locks for work that is not an HTTP handler.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{
    Claim, Lease, LockError, Locker, Manner, Miss, Released, ShutdownError, WaitsFor, renewer,
};
use crate::{
    settings::{Policy, SettingError, check_ttl},
    store::{Acquire, Hasher, Key, Name, Op, Reply, Store, StoreError, Token, backend_of},
};

/// Named locks across every process that shares a store.
///
/// Make one and clone it: clones share one renewal task and one queue for each name, served in
/// order of arrival. Every call is cancel-safe.
///
/// ```
/// use submit_guard::{LockError, Locks, MemoryStore, Released};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), LockError> {
/// let locks = Locks::new(MemoryStore::new());
///
/// let lease = locks.lock("stock:42").await?;
/// assert_eq!(locks.try_lock("stock:42").await.unwrap_err(), LockError::Contended);
/// assert_eq!(lease.release().await?, Released::Held);
///
/// let token = locks.run("stock:42", |lease| async move { lease.fencing_token() }).await?;
/// assert!(token > 0);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Locks {
    locker: Arc<Locker>,
    ttl: Duration,
    owner: Bytes,
}

/// Who holds a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockHolder {
    /// The holder's [`Locks::with_owner`] label.
    pub owner: String,
    /// The holder's [`Lease::fencing_token`].
    pub fencing_token: u64,
    /// When it took the lock, by the store's clock.
    pub since: SystemTime,
    /// How long the lock lasts unless it is renewed.
    pub expires_in: Duration,
}

fn name_of(name: &str) -> Name {
    Hasher::new("named").part(name).name()
}

impl Locks {
    /// Locks with a TTL of 10 s, owned by `pid` and this process's id.
    pub fn new(store: impl Store) -> Self {
        let owner = format!("pid {}", std::process::id()).into();
        Self { locker: Locker::new(backend_of(store)), ttl: Policy::DEFAULT_TTL, owner }
    }

    /// Sets how long a lock outlives a holder that died.
    ///
    /// # Errors
    /// If `ttl` is under 10 ms or over a year.
    pub fn with_ttl(self, ttl: Duration) -> Result<Self, SettingError> {
        check_ttl(ttl).map(|()| Self { ttl, ..self })
    }

    /// Sets the label that [`Self::holder`] shows to others, such as a host name.
    #[must_use]
    pub fn with_owner(self, owner: impl Into<String>) -> Self {
        Self { owner: owner.into().into(), ..self }
    }

    /// Takes the lock if it is free.
    ///
    /// # Errors
    /// [`LockError::Contended`] or [`LockError::Store`].
    pub async fn try_lock(&self, name: impl AsRef<str>) -> Result<Lease, LockError> {
        self.acquire(name_of(name.as_ref()), WaitsFor::Nobody).await
    }

    /// Waits for the lock, however long that takes.
    ///
    /// # Errors
    /// [`LockError::Store`].
    pub async fn lock(&self, name: impl AsRef<str>) -> Result<Lease, LockError> {
        self.acquire(name_of(name.as_ref()), WaitsFor::Anyone).await
    }

    /// Waits for the lock for at most `patience`, the trip to the store included.
    ///
    /// # Errors
    /// [`LockError::TimedOut`] or [`LockError::Store`].
    pub async fn lock_within(
        &self,
        name: impl AsRef<str>,
        patience: Duration,
    ) -> Result<Lease, LockError> {
        tokio::time::timeout(patience, self.lock(name)).await.unwrap_or(Err(LockError::TimedOut))
    }

    /// Waits for the lock, runs `work` to its end, and releases the lock.
    ///
    /// `work` is not interrupted if the lease is lost; it can watch [`Lease::lost`] for that.
    /// A store that fails only at the release does not cost you the output.
    ///
    /// # Errors
    /// [`LockError::Store`] if `work` did not start, and [`LockError::Lost`] if it ran but the
    /// lease did not last.
    pub async fn run<F: Future>(
        &self,
        name: impl AsRef<str>,
        work: impl FnOnce(Lease) -> F,
    ) -> Result<F::Output, LockError> {
        let lease = self.lock(name).await?;
        let output = work(lease.clone()).await;
        match lease.release().await {
            Ok(Released::Lost) => Err(LockError::Lost),
            _ => Ok(output),
        }
    }

    /// Who holds `name`, if anyone does.
    ///
    /// # Errors
    /// If the store failed.
    pub async fn holder(&self, name: impl AsRef<str>) -> Result<Option<LockHolder>, StoreError> {
        let lock = name_of(name.as_ref());
        let seen = self.locker.store.submit(Op::Peek { lock, record: Key::Record(lock) }).await?;
        Ok(seen.into_seen().holder.map(|(holder, expires_in)| LockHolder {
            owner: String::from_utf8_lossy(&holder.note).into(),
            fencing_token: holder.fence,
            since: SystemTime::UNIX_EPOCH + Duration::from_micros(holder.fence),
            expires_in,
        }))
    }

    /// Frees `name` whoever holds it, and returns whether anyone did.
    ///
    /// The holder is not stopped. It learns of the loss at its next renewal.
    ///
    /// # Errors
    /// If the store failed.
    pub async fn force_release(&self, name: impl AsRef<str>) -> Result<bool, StoreError> {
        let lock = name_of(name.as_ref());
        let held_here = self.locker.lines.tenure(lock);
        let reply = self.locker.store.submit(Op::Break { lock }).await?;
        held_here.inspect(|tenure| renewer::displace(&self.locker, tenure));
        Ok(reply == Reply::Done)
    }

    /// Waits up to `deadline` for every lease to end and its release to reach the store.
    ///
    /// # Errors
    /// If some have not by then.
    pub async fn shutdown(&self, deadline: Duration) -> Result<(), ShutdownError> {
        self.locker.drain(deadline).await
    }

    async fn acquire(&self, lock: Name, waits_for: WaitsFor) -> Result<Lease, LockError> {
        let mut claim = Claim {
            acquire: Acquire {
                note: self.owner.clone(),
                fenced: true,
                ..Acquire::new(lock, Token::unique(), self.ttl)
            },
            manner: Manner { waits_for, survives_outage: false },
            deadline: None,
            max_waiters: usize::MAX,
        };
        match self.locker.acquire(&mut claim).await {
            Ok(hold) => Lease::new(hold).ok_or(LockError::Contended),
            Err(Miss::Store(error)) => Err(error.into()),
            Err(_) => Err(LockError::Contended),
        }
    }
}
