//! What this process knows about one lock that it holds in the store.

use std::{pin::pin, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use crate::store::{Acquire, Name, Token};

#[derive(Debug)]
pub(super) struct Tenure {
    pub(super) lock: Name,
    pub(super) token: Token,
    pub(super) ttl: Duration,
    /// Zero for the guard's locks.
    pub(super) fence: u64,
    /// Its place in the line.
    pub(super) ticket: u64,
    state: Mutex<State>,
    loss: Notify,
}

#[derive(Debug)]
struct State {
    /// Counted from before the store was asked, so never later than the store's own expiry.
    valid_until: Instant,
    /// `None` while a renewal is under way, and once there will be no more.
    renew_at: Option<Instant>,
    is_lost: bool,
    is_over: bool,
}

impl Tenure {
    pub(super) fn new(acquire: &Acquire, asked_at: Instant, fence: u64, ticket: u64) -> Self {
        let Acquire { lock, token, ttl, .. } = *acquire;
        let (valid_until, renew_at) = (asked_at + ttl, Some(Self::renewal_due(asked_at, ttl)));
        let state = Mutex::new(State { valid_until, renew_at, is_lost: false, is_over: false });
        Self { lock, token, ttl, fence, ticket, state, loss: Notify::new() }
    }

    /// When to renew a lock that was taken or extended at `asked_at`.
    pub(super) fn renewal_due(asked_at: Instant, ttl: Duration) -> Instant {
        asked_at + ttl / 3
    }

    /// Once lost, always lost: a later renewal cannot vouch for the gap.
    pub(super) fn is_lost(&self) -> bool {
        self.check(&mut self.state.lock())
    }

    pub(super) fn is_held(&self) -> bool {
        let mut state = self.state.lock();
        !self.check(&mut state) && !state.is_over
    }

    fn check(&self, state: &mut State) -> bool {
        if !state.is_lost && !state.is_over && Instant::now() >= state.valid_until {
            self.lose(state);
        }
        state.is_lost
    }

    fn lose(&self, state: &mut State) {
        state.is_lost = true;
        self.loss.notify_waiters();
    }

    pub(super) async fn lost(&self) {
        loop {
            let mut loss = pin!(self.loss.notified());
            loss.as_mut().enable();
            let valid_until = {
                let mut state = self.state.lock();
                if self.check(&mut state) {
                    return;
                }
                (!state.is_over).then_some(state.valid_until)
            };
            match valid_until {
                Some(time) => drop(timeout_at(time, loss).await),
                None => loss.await,
            }
        }
    }

    /// Starts a renewal if one is due or nearly so; otherwise says when it will be.
    /// Renewing a little early lets many leases share a pass and a batch.
    pub(super) fn begin_renewal(&self, now: Instant) -> Result<(), Option<Instant>> {
        let renew_at = &mut self.state.lock().renew_at;
        renew_at.take_if(|due| *due <= now + self.ttl / 24).map(drop).ok_or(*renew_at)
    }

    /// The store extended the lock. Returns when to renew next.
    pub(super) fn renewed(&self, asked_at: Instant) -> Option<Instant> {
        let mut state = self.state.lock();
        self.check(&mut state);
        state.valid_until = asked_at + self.ttl;
        Self::schedule(&mut state, Self::renewal_due(asked_at, self.ttl))
    }

    /// The store did not answer. Returns when to try again. Trying goes on even after the local
    /// clock has run out, since the lock may still be there to keep duplicates away.
    pub(super) fn renewal_failed(&self) -> Option<Instant> {
        let pause = (self.ttl / 12).min(Duration::from_millis(50));
        Self::schedule(&mut self.state.lock(), Instant::now() + pause)
    }

    fn schedule(state: &mut State, time: Instant) -> Option<Instant> {
        state.renew_at = (!state.is_over).then_some(time);
        state.renew_at
    }

    /// The store no longer has the lock under this token. Returns whether that is a loss, which
    /// it is not for a renewal that arrived after the release.
    pub(super) fn displace(&self) -> bool {
        let mut state = self.state.lock();
        if !state.is_over {
            state.renew_at = None;
            self.lose(&mut state);
        }
        !state.is_over
    }

    /// Stops renewal as the release goes out. Returns whether the lease was lost by then.
    pub(super) fn end(&self) -> bool {
        let mut state = self.state.lock();
        let is_lost = self.check(&mut state);
        (state.is_over, state.renew_at) = (true, None);
        is_lost
    }

    /// The release found the lock gone.
    pub(super) fn ended_too_late(&self) {
        self.lose(&mut self.state.lock());
    }
}
