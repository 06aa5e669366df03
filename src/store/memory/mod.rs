//! The store for one process.

mod records;
mod table;

use std::{fmt, sync::Arc};

use parking_lot::Mutex;

use self::table::Table;
use super::{Backend, Op, Release, Store, StoreError, StoreErrorKind, Wakeups, sealed};

/// Keeps locks and records in this process: for one instance, for development and for tests.
///
/// Clones share their contents, so two layers on one `MemoryStore` behave like two instances on
/// one Redis. It follows tokio's paused time, and purges what has expired as it is used.
#[derive(Clone, Debug)]
pub struct MemoryStore(Arc<Memory>);

impl MemoryStore {
    pub(crate) const DEFAULT_MAX_MEMORY: usize = 256 << 20;

    /// An empty store, whose records may take 256 MiB.
    pub fn new() -> Self {
        Self::with_max_memory(Self::DEFAULT_MAX_MEMORY)
    }

    /// An empty store, whose records may take about this many bytes.
    ///
    /// At that bound the oldest answers give way, and their repeats get `already_submitted`. A
    /// spent key stays spent, so once there are only those, requests that need a new record get
    /// `store_unavailable`.
    pub fn with_max_memory(bytes: usize) -> Self {
        let state = State { table: Table::new(bytes), deferred: None };
        Self(Arc::new(Memory { state: Mutex::new(state), wakeups: Wakeups::default() }))
    }

    /// Plays an outage. While it lasts every operation fails, and locks run out after their TTL.
    /// Releases take effect when it ends.
    pub fn set_outage(&self, is_down: bool) {
        let mut state = self.0.state.lock();
        if is_down == state.deferred.is_some() {
            return;
        }
        state.table.set_renewing(!is_down);
        let deferred = std::mem::replace(&mut state.deferred, is_down.then(Vec::new));
        deferred.iter().flatten().for_each(|it| _ = state.table.release(it, &self.0.wakeups));
    }

    /// How many locks and records it holds.
    pub fn len(&self) -> usize {
        self.0.state.lock().table.len()
    }

    /// Whether it holds no lock or record.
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
    state: Mutex<State>,
    wakeups: Wakeups,
}

struct State {
    table: Table,
    /// During an outage, the releases that wait for its end.
    deferred: Option<Vec<Release>>,
}

impl Memory {
    /// The table is unlocked again before any caller hears, since a caller may submit more.
    fn apply<T>(&self, step: impl FnOnce(&mut State) -> T) -> T {
        step(&mut self.state.lock())
    }
}

impl State {
    fn table(&mut self) -> Result<&mut Table, StoreError> {
        let message = "the memory store is playing an outage";
        match self.deferred {
            Some(_) => Err(StoreError::new(StoreErrorKind::Unreachable, message)),
            None => Ok(&mut self.table),
        }
    }
}

impl Backend for Memory {
    fn submit(&self, op: Op) {
        match op {
            Op::Acquire(acquire, mut caller) => {
                caller.answer(self.apply(|state| state.table()?.acquire(acquire)));
            }
            Op::Release(release, mut caller) => caller.answer(self.apply(|state| {
                state.deferred.iter_mut().for_each(|deferred| deferred.push(release.clone()));
                Ok(state.table()?.release(&release, &self.wakeups))
            })),
            Op::Renew { lock, token, mut caller, .. } => {
                caller.answer(self.apply(|state| Ok(state.table()?.holds(lock, token))));
            }
            Op::Peek { lock, record, mut caller } => {
                caller.answer(self.apply(|state| Ok(state.table()?.peek(lock, record))));
            }
            Op::Forget { name, mut caller, .. } => {
                caller.answer(self.apply(|state| Ok(state.table()?.forget(name))));
            }
        }
    }

    fn wakeups(&self) -> &Wakeups {
        &self.wakeups
    }

    fn listen(&self) -> bool {
        true
    }

    fn backlog(&self) -> usize {
        self.state.lock().deferred.as_ref().map_or(0, Vec::len)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.state.lock().table.len();
        f.debug_struct("Memory").field("len", &len).finish_non_exhaustive()
    }
}
