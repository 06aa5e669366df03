//! The locks that a store is keeping alive, and when each is next renewed.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;

use crate::store::{Acquire, Caller, LeaseState, Name, Op, Token, redis::job::Job};

#[derive(Default)]
pub(super) struct Leases {
    by_token: HashMap<Token, Entry>,
    /// No lease is due before this.
    next_due: Option<Instant>,
}

struct Entry {
    lease: Weak<LeaseState>,
    lock: Name,
    ttl: Duration,
    due: Instant,
}

impl Leases {
    /// Returns whether it is due before all others.
    pub(super) fn insert(
        &mut self,
        acquire: &Acquire,
        lease: &Arc<LeaseState>,
        since: Instant,
    ) -> bool {
        let Acquire { lock, token, ttl, .. } = *acquire;
        let due = since + ttl / 3;
        self.by_token.insert(token, Entry { lease: Arc::downgrade(lease), lock, ttl, due });
        let is_first = self.next_due.is_none_or(|next| due < next);
        self.next_due = self.next_due.filter(|_| !is_first).or(Some(due));
        is_first
    }

    /// Adds the renewals that are due to `jobs`, and returns when the next will be. Each is sent
    /// again before long unless it is known to have worked, even after the local clock has run
    /// out, since the lock may still be there to keep duplicates away.
    pub(super) fn renew(&mut self, now: Instant, jobs: &mut Vec<Job>) -> Option<Instant> {
        if self.next_due? <= now {
            self.by_token.retain(|_, entry| entry.lease.strong_count() > 0);
            self.by_token.shrink_to(self.by_token.len() * 4 + 64);
            for (&token, &mut Entry { lock, ttl, ref mut due, .. }) in &mut self.by_token {
                // Renewing a little early lets many leases share a pass and a batch.
                if *due <= now + ttl / 24 {
                    *due = now + ttl / 24 + (ttl / 8).min(Duration::from_millis(500));
                    jobs.push(Job::new(Op::Renew { lock, token, ttl, caller: Caller::Nobody }));
                }
            }
            self.next_due = self.by_token.values().map(|entry| entry.due).min();
        }
        self.next_due
    }

    /// A server that may have been deposed has extended only its own copy of the lock.
    pub(super) fn renewed(&mut self, token: Token, sent_at: Instant, may_be_deposed: bool) {
        let Some(entry) = self.by_token.get_mut(&token) else { return };
        entry.lease.upgrade().inspect(|lease| lease.last_until(Some(sent_at + entry.ttl)));
        if !may_be_deposed {
            entry.due = entry.due.max(sent_at + entry.ttl / 3);
        }
    }

    /// A renewal found the lock gone. If its release is still on its way, that may be its doing,
    /// on a server that has been deposed. So renewing goes on.
    pub(super) fn missed(&mut self, token: Token) {
        let lease = self.by_token.get(&token).and_then(|entry| entry.lease.upgrade());
        if lease.is_some_and(|lease| lease.revoke()) {
            self.by_token.remove(&token);
        }
    }

    /// A release of this token has landed, its own or a forced one.
    pub(super) fn released(&mut self, token: Token) {
        let lease = self.by_token.remove(&token).and_then(|entry| entry.lease.upgrade());
        lease.map(|lease| lease.revoke());
    }
}
