//! The store for one process.

mod table;

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::Instant};

use self::table::Table;
use super::{Backend, Op, Pending, Store, StoreError, StoreErrorKind, Wakeups, sealed};

const SHARDS: usize = 16;

/// Keeps locks and records in this process: for one instance, for development and for tests.
///
/// Clones share their contents, so two layers on one `MemoryStore` behave like two instances on
/// one Redis. It follows tokio's paused time, and purges what has expired.
#[derive(Clone, Debug)]
pub struct MemoryStore(Arc<Memory>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self(Arc::new_cyclic(|this| Memory {
            this: this.clone(),
            shards: Default::default(),
            wakeups: Wakeups::default(),
            is_down: AtomicBool::new(false),
            deferred: Mutex::default(),
            is_purging: AtomicBool::new(false),
        }))
    }

    /// Plays an outage. While it lasts every operation fails; releases take effect when it ends.
    pub fn set_outage(&self, is_down: bool) {
        let mut deferred = self.0.deferred.lock();
        if !is_down {
            deferred.drain(..).for_each(|release| drop(self.0.apply(release)));
        }
        self.0.is_down.store(is_down, Ordering::SeqCst);
    }

    /// How many locks and records are in memory. Expired ones count until they are purged.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no lock or record is in memory.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl Store for MemoryStore {}

impl sealed::Sealed for MemoryStore {
    fn into_backend(self) -> sealed::Erased {
        sealed::Erased(self.0)
    }
}

struct Memory {
    this: Weak<Self>,
    shards: [Mutex<Table>; SHARDS],
    wakeups: Wakeups,
    is_down: AtomicBool,
    deferred: Mutex<Vec<Op>>,
    is_purging: AtomicBool,
}

impl Memory {
    fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }

    fn apply(&self, op: Op) -> Pending {
        // A lock is always released in the end, so only a record can be left to expire.
        let may_leave_record = matches!(&op, Op::Release(release) if release.settle.is_some())
            || matches!(&op, Op::Acquire(acquire) if acquire.probe.is_some());
        let shard = &self.shards[usize::from(op.lock().tag) % SHARDS];
        let reply = shard.lock().apply(op, Instant::now(), &self.wakeups);
        if may_leave_record
            && !self.is_purging.load(Ordering::Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && !self.is_purging.swap(true, Ordering::SeqCst)
        {
            runtime.spawn(Purger(self.this.clone()).run());
        }
        Pending::ready(Ok(reply))
    }
}

impl Backend for Memory {
    fn submit(&self, op: Op) -> Pending {
        if self.is_down.load(Ordering::SeqCst) {
            let mut deferred = self.deferred.lock();
            if self.is_down.load(Ordering::SeqCst) {
                deferred.extend(matches!(op, Op::Release(_)).then_some(op));
                let message = "the memory store is playing an outage";
                return Pending::ready(Err(StoreError::new(StoreErrorKind::Unreachable, message)));
            }
        }
        self.apply(op)
    }

    fn wakeups(&self) -> &Wakeups {
        &self.wakeups
    }

    fn listen(&self) -> bool {
        true
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn backlog(&self) -> usize {
        self.deferred.lock().len()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Frees expired values for as long as the store lives.
struct Purger(Weak<Memory>);

impl Purger {
    async fn run(self) {
        let mut left = 0;
        loop {
            // A pass visits every value, so a fuller store gets fewer of them.
            tokio::time::sleep(Duration::from_secs(1) + Duration::from_micros(10) * left).await;
            let Some(memory) = self.0.upgrade() else { return };
            memory.shards.iter().for_each(|shard| shard.lock().purge(Instant::now()));
            left = u32::try_from(memory.len()).unwrap_or(u32::MAX);
        }
    }
}

impl Drop for Purger {
    /// Its runtime has ended. The next write starts another.
    fn drop(&mut self) {
        if let Some(memory) = self.0.upgrade() {
            memory.is_purging.store(false, Ordering::SeqCst);
        }
    }
}
