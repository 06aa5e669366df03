//! Rivals for one lock in this process. They stand in line, and only the first talks to the store.

use std::{
    collections::{BTreeMap, hash_map},
    fmt,
    sync::Arc,
};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{Claim, Locker, Manner, Miss, WaitsFor, tenure::Tenure};
use crate::store::{Name, StoreError};

const SHARDS: usize = 32;

pub(super) struct Lines([Mutex<Shard>; SHARDS]);

#[derive(Default)]
struct Shard {
    lines: HashMap<Name, Line>,
    /// The number of tickets issued. They order arrivals, and are never reused.
    tickets: u64,
}

#[derive(Default)]
struct Line {
    /// The ticket of whoever has the turn.
    front: u64,
    front_waits: bool,
    /// The holder's note, here or elsewhere. `None` while the front is still asking.
    holder: Option<Bytes>,
    /// Whether any holder has been seen since the line formed.
    is_contended: bool,
    /// Set while the front holds the lock in the store.
    tenure: Option<Arc<Tenure>>,
    waiters: BTreeMap<u64, Waiter>,
    /// How many waiters would leave on hearing of some holder. Usually none, which spares a scan.
    choosy: usize,
}

struct Waiter {
    note: Bytes,
    manner: Manner,
    call: oneshot::Sender<Result<Turn, Miss>>,
}

impl Waiter {
    fn is_choosy(&self) -> bool {
        self.manner.waits_for != WaitsFor::Anyone
    }
}

impl Line {
    fn remove(&mut self, ticket: u64) -> Option<Waiter> {
        self.waiters
            .remove(&ticket)
            .inspect(|waiter| self.choosy -= usize::from(waiter.is_choosy()))
    }

    fn dismiss(&mut self, miss: &Miss, leaves: impl Fn(u64, &Waiter) -> bool) {
        let leaving = self.waiters.iter().filter(|(ticket, waiter)| leaves(**ticket, waiter));
        for ticket in leaving.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
            self.remove(ticket).map(|waiter| waiter.call.send(Err(miss.clone())));
        }
    }

    /// Sends away those up to `last_ticket` who will not wait for this holder.
    fn turn_away(&mut self, holder: &Bytes, last_ticket: u64) {
        self.is_contended = true;
        if self.choosy > 0 {
            self.dismiss(&Miss::Busy(holder.clone()), |ticket, waiter| {
                ticket <= last_ticket && !waiter.manner.waits_for.includes(&waiter.note, holder)
            });
        }
    }
}

pub(super) enum Entry<'a> {
    First(Turn),
    Behind(Place<'a>),
}

impl Lines {
    pub(super) fn new() -> Self {
        Self(Default::default())
    }

    fn shard(&self, lock: Name) -> MutexGuard<'_, Shard> {
        self.0[usize::from(lock.id[15]) % SHARDS].lock()
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|shard| shard.lock().lines.len()).sum()
    }

    pub(super) fn enter<'a>(locker: &'a Arc<Locker>, claim: &Claim) -> Result<Entry<'a>, Miss> {
        let (lock, note, manner) = (claim.acquire.lock, &claim.acquire.note, claim.manner);
        let waits = manner.waits_for != WaitsFor::Nobody;
        let mut shard = locker.lines.shard(lock);
        shard.tickets += 1;
        let ticket = shard.tickets;
        let line = match shard.lines.entry(lock) {
            hash_map::Entry::Occupied(line) => line.into_mut(),
            hash_map::Entry::Vacant(vacant) => {
                vacant.insert(Line { front: ticket, ..Line::default() });
                let locker = Arc::clone(locker);
                return Ok(Entry::First(Turn {
                    locker,
                    lock,
                    ticket,
                    speaks_for: ticket,
                    has_waited: false,
                }));
            }
        };
        match &line.holder {
            Some(holder) if !manner.waits_for.includes(note, holder) => {
                Err(Miss::Busy(holder.clone()))
            }
            _ if waits
                && line.waiters.len() + usize::from(line.front_waits) >= claim.max_waiters =>
            {
                Err(Miss::TooManyWaiters)
            }
            _ => {
                let (call, called) = oneshot::channel();
                let waiter = Waiter { note: note.clone(), manner, call };
                line.choosy += usize::from(waiter.is_choosy());
                line.waiters.insert(ticket, waiter);
                Ok(Entry::Behind(Place { locker, lock, ticket, called }))
            }
        }
    }

    /// Visits the tenure of every lock held, and gives back memory that a burst left idle.
    pub(super) fn for_each_tenure(&self, mut visit: impl FnMut(&Arc<Tenure>)) {
        for shard in &self.0 {
            let lines = &mut shard.lock().lines;
            lines.values().filter_map(|line| line.tenure.as_ref()).for_each(&mut visit);
            lines.shrink_to(lines.len() * 4 + 64);
        }
    }

    pub(super) fn tenure(&self, lock: Name) -> Option<Arc<Tenure>> {
        self.shard(lock).lines.get(&lock)?.tenure.clone()
    }

    /// Gives the turn to the next in line, if `ticket` still has it.
    pub(super) fn pass_on(locker: &Arc<Locker>, lock: Name, ticket: u64) {
        let mut shard = locker.lines.shard(lock);
        let speaks_for = shard.tickets;
        let hash_map::Entry::Occupied(mut entry) = shard.lines.entry(lock) else { return };
        let line = entry.get_mut();
        if line.front != ticket {
            return;
        }
        let next = line.waiters.keys().next().copied();
        let Some((ticket, waiter)) = next.and_then(|next| Some((next, line.remove(next)?))) else {
            entry.remove();
            return;
        };
        let has_waited = line.is_contended && waiter.manner.waits_for != WaitsFor::Nobody;
        (line.front, line.front_waits, line.holder, line.tenure) = (ticket, has_waited, None, None);
        // If the waiter has just gone, the turn is dropped and passes on again, which locks the shard.
        drop(shard);
        let _ = waiter.call.send(Ok(Turn {
            locker: Arc::clone(locker),
            lock,
            ticket,
            speaks_for,
            has_waited,
        }));
    }
}

impl fmt::Debug for Lines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lines").field("len", &self.len()).finish()
    }
}

/// A place behind the front. Dropping it leaves the line.
pub(super) struct Place<'a> {
    locker: &'a Locker,
    lock: Name,
    ticket: u64,
    called: oneshot::Receiver<Result<Turn, Miss>>,
}

impl Place<'_> {
    pub(super) async fn wait(mut self, deadline: Option<Instant>) -> Result<Turn, Miss> {
        if let Some(deadline) = deadline {
            if let Ok(Ok(call)) = timeout_at(deadline, &mut self.called).await {
                return call;
            }
            // Until the store has answered there may be no holder at all, only an outage.
            let lines = &self.locker.lines;
            if lines.shard(self.lock).lines.get(&self.lock).is_some_and(|line| line.is_contended) {
                return Err(Miss::TimedOut);
            }
            self.lose_patience();
        }
        (&mut self.called).await.unwrap_or(Err(Miss::TimedOut))
    }

    fn lose_patience(&self) {
        let mut shard = self.locker.lines.shard(self.lock);
        let Some(line) = shard.lines.get_mut(&self.lock) else { return };
        if let Some(mut waiter) = line.remove(self.ticket).filter(|_| !line.is_contended) {
            waiter.manner.waits_for = WaitsFor::Nobody;
            line.choosy += 1;
            line.waiters.insert(self.ticket, waiter);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(line) = self.locker.lines.shard(self.lock).lines.get_mut(&self.lock) {
            line.remove(self.ticket);
        }
    }
}

/// The front of a line: the right to ask the store for the lock, and then to hold it.
/// Dropping it calls the next in line.
#[derive(Debug)]
pub(super) struct Turn {
    pub(super) locker: Arc<Locker>,
    lock: Name,
    pub(super) ticket: u64,
    /// The last ticket issued before this turn began. What the store tells this turn is no older
    /// than those arrivals; anyone later may have seen a release since, and must ask again.
    speaks_for: u64,
    /// Whether it got here by waiting out a holder.
    pub(super) has_waited: bool,
}

impl Turn {
    fn update(&self, change: impl FnOnce(&mut Line)) {
        let mut shard = self.locker.lines.shard(self.lock);
        shard.lines.get_mut(&self.lock).filter(|line| line.front == self.ticket).map(change);
    }

    /// This turn now holds the lock: in the store, or without a tenure in this process alone.
    pub(super) fn hold(&self, note: Bytes, tenure: Option<Arc<Tenure>>) {
        self.update(|line| {
            line.turn_away(&note, u64::MAX);
            (line.holder, line.tenure, line.front_waits) = (Some(note), tenure, false);
        });
    }

    /// This turn will wait for a holder elsewhere.
    pub(super) fn wait_for(&self, holder: &Bytes) {
        self.update(|line| {
            line.turn_away(holder, u64::MAX);
            (line.holder, line.front_waits) = (Some(holder.clone()), true);
        });
    }

    /// This turn met a holder elsewhere, and is leaving.
    pub(super) fn share_busy(&self, holder: &Bytes) {
        self.update(|line| line.turn_away(holder, self.speaks_for));
    }

    /// A record stopped this turn, so it stops those with the same note who came before it asked.
    pub(super) fn share_record(&self, note: &Bytes, record: &Bytes) {
        self.update(|line| {
            let miss = Miss::Found(record.clone());
            line.dismiss(&miss, |ticket, waiter| ticket <= self.speaks_for && waiter.note == note);
        });
    }

    /// The attempt that all in line were waiting on has ended this way.
    pub(super) fn share_ending(&self, ending: &Miss) {
        self.update(|line| line.dismiss(ending, |_, _| true));
    }

    /// One outage answers the whole line, so that nobody waits out several timeouts.
    pub(super) fn share_outage(&self, error: &StoreError) {
        let miss = Miss::Store(error.clone());
        self.update(|line| line.dismiss(&miss, |_, waiter| !waiter.manner.survives_outage));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        Lines::pass_on(&self.locker, self.lock, self.ticket);
    }
}
