//! Carries the news of a release to whoever in this process is waiting for that lock.

use std::{collections::hash_map::Entry, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::Name;

/// One watcher for each layer that shares the store.
type Watchers = SmallVec<[Arc<Notify>; 1]>;

#[derive(Debug, Default)]
pub(crate) struct Wakeups(Mutex<HashMap<Name, Watchers>>);

impl Wakeups {
    pub(crate) fn watch(&self, lock: Name) -> Watch<'_> {
        let notify = Arc::new(Notify::new());
        self.0.lock().entry(lock).or_default().push(Arc::clone(&notify));
        Watch { wakeups: self, lock, notify }
    }

    pub(crate) fn wake(&self, lock: Name) {
        self.0.lock().get(&lock).into_iter().flatten().for_each(|notify| notify.notify_one());
    }

    pub(super) fn wake_all(&self) {
        self.0.lock().values().flatten().for_each(|notify| notify.notify_one());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// Catches every announcement from its creation on, even between calls to `released`.
#[derive(Debug)]
pub(crate) struct Watch<'a> {
    wakeups: &'a Wakeups,
    lock: Name,
    notify: Arc<Notify>,
}

impl Watch<'_> {
    pub(crate) async fn released(&self) {
        self.notify.notified().await;
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = self.wakeups.0.lock().entry(self.lock) {
            entry.get_mut().retain(|notify| !Arc::ptr_eq(notify, &self.notify));
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }
}
