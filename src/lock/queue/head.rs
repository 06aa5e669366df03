use std::sync::Arc;

use bytes::Bytes;

use super::{Queue, Queues};
use crate::{
    lock::{Locker, NotAcquired},
    store::{Name, StoreError},
};

/// A head's place in its queue. It does nothing once the queue has moved on.
#[derive(Clone, Debug)]
pub(crate) struct Position {
    pub(in crate::lock) locker: Arc<Locker>,
    pub(super) lock: Name,
    pub(super) ticket: u64,
}

impl Position {
    fn update(&self, change: impl FnOnce(&mut Queue)) {
        let mut shard = self.locker.queues.shard(self.lock);
        shard.queues.get_mut(&self.lock).filter(|queue| queue.head == self.ticket).map(change);
    }

    /// Says that the holder will not come to nothing, so that nobody need wait to see.
    pub(crate) fn commit(&self) {
        self.update(|queue| {
            queue.holder.take().into_iter().for_each(|it| queue.set_holder(it, true))
        });
    }

    /// Calls the first waiter.
    pub(in crate::lock) fn resign(&self) {
        Queues::advance(&self.locker, self.lock, self.ticket);
    }
}

/// The head of a queue: the right to ask the store for the lock, and then to hold it.
/// Dropping it calls the first waiter.
#[derive(Debug)]
pub(in crate::lock) struct Head {
    pub(in crate::lock) position: Position,
    /// What the head has learnt is no older than the arrivals up to this ticket. Anyone later may
    /// have seen a release since, and must ask again.
    pub(in crate::lock) speaks_for: u64,
    pub(in crate::lock) has_met_holder: bool,
}

impl Head {
    /// The last ticket issued so far.
    pub(in crate::lock) fn arrivals(&self) -> u64 {
        self.position.locker.queues.shard(self.position.lock).tickets
    }

    /// It now holds the lock, in the store or in this process alone.
    pub(in crate::lock) fn hold(&self, note: Bytes) {
        self.position.update(|queue| {
            queue.set_holder(note, false);
            queue.is_head_waiting = false;
        });
    }

    /// It will wait for a holder elsewhere.
    pub(in crate::lock) fn wait_for(&mut self, holder: Bytes) {
        self.has_met_holder = true;
        self.position.update(|queue| {
            queue.set_holder(holder, true);
            queue.is_head_waiting = true;
        });
    }

    /// It will not wait any longer for a holder elsewhere.
    pub(in crate::lock) fn share_busy(&self, holder: Bytes, is_committed: bool) -> NotAcquired {
        self.position.update(|queue| queue.meet(&holder, is_committed, self.speaks_for));
        NotAcquired::Busy(holder)
    }

    /// A record stopped it, and so stops those with the same note.
    pub(in crate::lock) fn share_record(&self, note: &Bytes, record: Bytes) -> NotAcquired {
        let why = NotAcquired::Found(record);
        self.position
            .update(|queue| queue.dismiss(self.speaks_for, &why, |entry| entry.note == note));
        why
    }

    /// The attempt that all in the queue were waiting on has ended this way.
    pub(in crate::lock) fn share_ending(&self, why: NotAcquired) -> NotAcquired {
        self.position.update(|queue| queue.dismiss(self.speaks_for, &why, |_| true));
        why
    }

    /// One outage answers the whole queue, so that nobody waits out several timeouts.
    pub(in crate::lock) fn share_outage(&self, error: &StoreError) {
        let why = NotAcquired::Store(error.clone());
        self.position.update(|queue| queue.dismiss(u64::MAX, &why, |entry| !entry.survives_outage));
    }
}

impl Drop for Head {
    fn drop(&mut self) {
        self.position.resign();
    }
}
