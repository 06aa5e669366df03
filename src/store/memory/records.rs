//! Records that expire, within a bound on their bytes.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use crate::store::{Key, Payload};

/// About what the maps and the allocator spend on one record.
const OVERHEAD: usize = 320;

pub(super) struct Records {
    records: HashMap<Key, Record>,
    by_expiry: BTreeMap<(Instant, u64), Key>,
    /// The records that can shrink to their fallback, the oldest first.
    shrinkable: BTreeMap<u64, (Key, Bytes)>,
    written: u64,
    used: usize,
    /// What shrinking all of them would save.
    spare: usize,
    limit: usize,
}

struct Record {
    bytes: Bytes,
    expires: Instant,
    serial: u64,
}

impl Records {
    pub(super) fn new(limit: usize) -> Self {
        let (records, by_expiry, shrinkable) = Default::default();
        Self { records, by_expiry, shrinkable, written: 0, used: 0, spare: 0, limit }
    }

    pub(super) fn len(&mut self) -> usize {
        self.purge();
        self.records.len()
    }

    /// The record, and the time that it has left.
    pub(super) fn get(&mut self, key: Key) -> Option<(Bytes, Duration)> {
        let now = self.purge();
        self.records.get(&key).map(|record| (record.bytes.clone(), record.expires - now))
    }

    /// Whether there would be no room for another record, even with every answer gone.
    pub(super) fn is_full(&self) -> bool {
        self.used - self.spare + OVERHEAD > self.limit
    }

    /// Always writes, since the fallback may be all that keeps a key spent.
    pub(super) fn insert(&mut self, key: Key, payload: &Payload, ttl: Duration) {
        let expires = self.purge() + ttl;
        self.remove(key);
        self.written += 1;
        let fits = self.used - self.spare + OVERHEAD + payload.whole.len() <= self.limit;
        // A copy, so that what is stored does not count against the layer's buffer budget.
        let bytes = Bytes::copy_from_slice(if fits { &payload.whole } else { &payload.fallback });
        if bytes.len() > payload.fallback.len() {
            self.spare += bytes.len() - payload.fallback.len();
            self.shrinkable.insert(self.written, (key, payload.fallback.clone()));
        }
        self.used += OVERHEAD + bytes.len();
        self.by_expiry.insert((expires, self.written), key);
        self.records.insert(key, Record { bytes, expires, serial: self.written });

        while self.used > self.limit
            && let Some((&oldest, _)) = self.shrinkable.first_key_value()
        {
            self.shrink(oldest);
        }
    }

    pub(super) fn remove(&mut self, key: Key) {
        let Some(&Record { serial, expires, .. }) = self.records.get(&key) else { return };
        self.shrink(serial);
        self.by_expiry.remove(&(expires, serial));
        self.used -= self.records.remove(&key).map_or(0, |record| OVERHEAD + record.bytes.len());
    }

    fn shrink(&mut self, serial: u64) {
        if let Some((key, fallback)) = self.shrinkable.remove(&serial)
            && let Some(record) = self.records.get_mut(&key)
        {
            let saved = record.bytes.len() - fallback.len();
            (self.used, self.spare, record.bytes) =
                (self.used - saved, self.spare - saved, fallback);
        }
    }

    /// Frees what has expired, and returns the time.
    fn purge(&mut self) -> Instant {
        let now = Instant::now();
        while let Some((&(expires, _), &key)) = self.by_expiry.first_key_value()
            && expires <= now
        {
            self.remove(key);
        }
        self.records.shrink_to(self.records.len() * 4 + 64);
        now
    }
}
