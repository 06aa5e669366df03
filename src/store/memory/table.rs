//! The store's operations on plain maps.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use crate::store::{
    Acquire, Holder, Key, Name, Op, Probe, Release, Reply, Settle, Waiting, Wakeups, op::Seen,
};

#[derive(Default)]
pub(super) struct Table {
    locks: Expiring<Lock>,
    records: Expiring<Bytes>,
    fence: u64,
}

struct Lock {
    holder: Holder,
    is_awaited: bool,
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.locks.0.len() + self.records.0.len()
    }

    pub(super) fn purge(&mut self, now: Instant) {
        self.locks.purge(now);
        self.records.purge(now);
    }

    pub(super) fn apply(&mut self, op: Op, now: Instant, wakeups: &Wakeups) -> Reply {
        let done_if = |happened| if happened { Reply::Done } else { Reply::Missing };
        match op {
            Op::Acquire(acquire) => self.acquire(acquire, now),
            Op::Release(release) => done_if(self.release(release, now, wakeups)),
            Op::Renew { lock, token, ttl } => {
                let held = self.locks.entry(Key::Lock(lock), now);
                let mine = held.filter(|(lock, _)| lock.holder.token == token);
                done_if(mine.map(|(_, expiry)| *expiry = now + ttl).is_some())
            }
            Op::Peek { lock, record } => {
                let holder = self.locks.entry(Key::Lock(lock), now);
                let record = self.records.entry(record, now);
                Reply::Seen(Box::new(Seen {
                    holder: holder.map(|(lock, expiry)| (lock.holder.clone(), *expiry - now)),
                    record: record.map(|(bytes, expiry)| (bytes.clone(), *expiry - now)),
                }))
            }
            Op::Break { lock } => {
                let broken = self.locks.remove(Key::Lock(lock), now);
                wakeups.wake(lock);
                done_if(broken.is_some())
            }
            Op::Forget { name } => match self.locks.get(Key::Lock(name), now) {
                Some(lock) => Reply::Busy(lock.holder.clone()),
                None => done_if(self.records.remove(Key::Record(name), now).is_some()),
            },
        }
    }

    fn acquire(&mut self, acquire: Acquire, now: Instant) -> Reply {
        let Acquire { lock, token, note, ttl, waiting, fenced, probe, .. } = acquire;
        let (key, turnstile) = (Key::Lock(lock), Key::Turnstile(lock));
        let mut holder = Holder { token, note, fence: 0 };
        let mut owner = |key| self.locks.get(key, now).map(|lock| lock.holder.token);
        let (held, next) = (owner(key), waiting.takes_turns().then(|| owner(turnstile)).flatten());
        let is_repeat = held == Some(token);

        let blocker = match (held, next) {
            (Some(_), _) if !is_repeat => self.locks.get(key, now),
            (None, Some(next)) if next != token => self.locks.get(turnstile, now),
            _ => None,
        };
        if let Some(blocker) = blocker {
            blocker.is_awaited |= waiting != Waiting::No;
            let busy = Reply::Busy(blocker.holder.clone());
            if waiting == Waiting::Starving && next.is_none_or(|next| next == token) {
                self.hold(turnstile, holder, now, Acquire::TURNSTILE_TTL, false);
            }
            return busy;
        }

        let record = match probe.map(|probe| self.probe(*probe, is_repeat, now)) {
            Some(Err(found)) => return Reply::Found(found),
            Some(Ok(passed_over)) => passed_over,
            None => None,
        };
        if fenced {
            let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
            self.fence = clock.max(self.fence + 1);
            holder.fence = self.fence;
        }
        let fence = holder.fence;
        let passed = (next == Some(token)).then(|| self.locks.remove(turnstile, now)).flatten();
        self.hold(key, holder, now, ttl, passed.is_some_and(|turnstile| turnstile.is_awaited));
        Reply::Granted { fence, record }
    }

    /// Sets a lock, keeping the mark of whoever already waits on it.
    fn hold(&mut self, key: Key, holder: Holder, now: Instant, ttl: Duration, is_awaited: bool) {
        let is_awaited = is_awaited || self.locks.get(key, now).is_some_and(|old| old.is_awaited);
        self.locks.0.insert(key, (Lock { holder, is_awaited }, now + ttl));
    }

    /// `Err` is a record that stops the acquire, and `Ok` one that does not.
    fn probe(
        &mut self,
        probe: Probe,
        is_repeat: bool,
        now: Instant,
    ) -> Result<Option<Bytes>, Bytes> {
        let key = Key::Record(probe.record());
        let mut is_free = |lock: Name| self.locks.get(Key::Lock(lock), now).is_none();
        match (probe, self.records.get(key, now).cloned()) {
            (Probe::Match { prefix, behind, .. }, Some(record))
                if !is_repeat && record.starts_with(&prefix) && behind.is_none_or(&mut is_free) =>
            {
                Err(record)
            }
            (Probe::Match { .. }, record) => Ok(record),
            (Probe::Mark { .. }, _) if is_repeat => Ok(None),
            (Probe::Mark { .. }, Some(record)) => Err(record),
            (Probe::Mark { marker, keep, .. }, None) => {
                self.records.0.insert(key, (marker, now + keep));
                Ok(None)
            }
        }
    }

    fn release(&mut self, release: Release, now: Instant, wakeups: &Wakeups) -> bool {
        let Release { key, token, settle } = release;
        let is_mine = self.locks.get(key, now).is_some_and(|lock| lock.holder.token == token);
        let is_awaited = is_mine && self.locks.remove(key, now).is_some_and(|lock| lock.is_awaited);
        if let Some(Settle { record, marker, answer, keep, share }) = settle.map(|boxed| *boxed) {
            // A copy, so that what is stored does not count against the layer's buffer budget.
            let answer = Bytes::copy_from_slice(&answer);
            let record = Key::Record(record);
            let current = self.records.get(record, now).map(|bytes| &*bytes);
            let is_marked = marker.is_some() && current == marker.as_ref();
            let may_write = is_marked || current.is_none() || (is_mine && marker.is_none());
            match keep {
                Some(keep) if may_write => {
                    self.records.0.insert(record, (answer.clone(), now + keep));
                }
                None if is_marked => drop(self.records.remove(record, now)),
                _ => {}
            }
            if let Some(share) = share.filter(|_| is_awaited || !is_mine) {
                self.records.0.insert(Key::answer(key.name(), token), (answer, now + share));
            }
        }
        if is_awaited {
            wakeups.wake(key.name());
        }
        is_mine
    }
}

/// A map that hides values past their expiry.
struct Expiring<T>(HashMap<Key, (T, Instant)>);

impl<T> Default for Expiring<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Expiring<T> {
    fn entry(&mut self, key: Key, now: Instant) -> Option<&mut (T, Instant)> {
        self.0.get_mut(&key).filter(|(_, expiry)| *expiry > now)
    }

    fn get(&mut self, key: Key, now: Instant) -> Option<&mut T> {
        self.entry(key, now).map(|(value, _)| value)
    }

    fn remove(&mut self, key: Key, now: Instant) -> Option<T> {
        self.0.remove(&key).filter(|(_, expiry)| *expiry > now).map(|(value, _)| value)
    }

    fn purge(&mut self, now: Instant) {
        self.0.retain(|_, (_, expiry)| *expiry > now);
        self.0.shrink_to(self.0.len() * 2 + 16);
    }
}
