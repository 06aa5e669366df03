use std::sync::Arc;

use bytes::Bytes;

use super::{Line, Lines};
use crate::{
    lock::{Locker, Miss, tenure::Tenure},
    store::{Name, StoreError},
};

/// The front of a line: the right to ask the store for the lock, and then to hold it.
/// Dropping it calls the next in line.
#[derive(Debug)]
pub(in crate::lock) struct Turn {
    pub(in crate::lock) locker: Arc<Locker>,
    pub(super) lock: Name,
    pub(in crate::lock) ticket: u64,
    /// The last ticket issued before this turn began. What the store tells this turn is no older
    /// than those arrivals; anyone later may have seen a release since, and must ask again.
    pub(super) speaks_for: u64,
    /// Whether it got here by waiting out a holder.
    pub(in crate::lock) has_waited: bool,
}

impl Turn {
    fn update(&self, change: impl FnOnce(&mut Line)) {
        let mut shard = self.locker.lines.shard(self.lock);
        shard.lines.get_mut(&self.lock).filter(|line| line.front == self.ticket).map(change);
    }

    /// This turn now holds the lock: in the store, or without a tenure in this process alone.
    pub(in crate::lock) fn hold(&self, note: Bytes, tenure: Option<Arc<Tenure>>) {
        self.update(|line| {
            line.turn_away(&note, u64::MAX);
            (line.holder, line.tenure, line.front_waits) = (Some(note), tenure, false);
        });
    }

    /// This turn will wait for a holder elsewhere.
    pub(in crate::lock) fn wait_for(&self, holder: &Bytes) {
        self.update(|line| {
            line.turn_away(holder, u64::MAX);
            (line.holder, line.front_waits) = (Some(holder.clone()), true);
        });
    }

    /// This turn met a holder elsewhere, and is leaving.
    pub(in crate::lock) fn share_busy(&self, holder: &Bytes) {
        self.update(|line| line.turn_away(holder, self.speaks_for));
    }

    /// A record stopped this turn, so it stops those with the same note who came before it asked.
    pub(in crate::lock) fn share_record(&self, note: &Bytes, record: &Bytes) {
        self.update(|line| {
            let miss = Miss::Found(record.clone());
            line.dismiss(&miss, |ticket, waiter| ticket <= self.speaks_for && waiter.note == note);
        });
    }

    /// The attempt that all in line were waiting on has ended this way.
    pub(in crate::lock) fn share_ending(&self, ending: &Miss) {
        self.update(|line| line.dismiss(ending, |_, _| true));
    }

    /// One outage answers the whole line, so that nobody waits out several timeouts.
    pub(in crate::lock) fn share_outage(&self, error: &StoreError) {
        let miss = Miss::Store(error.clone());
        self.update(|line| line.dismiss(&miss, |_, waiter| !waiter.manner.survives_outage));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        Lines::pass_on(&self.locker, self.lock, self.ticket);
    }
}
