//! Rivals for one lock in this process. They stand in line, and only the first talks to the store.

mod place;
mod turn;

use std::{
    collections::{BTreeMap, hash_map},
    fmt,
    sync::Arc,
};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

pub(super) use self::{place::Place, turn::Turn};
use super::{Claim, Locker, Manner, Miss, WaitsFor, tenure::Tenure};
use crate::store::Name;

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
