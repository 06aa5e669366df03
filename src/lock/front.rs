//! The first in line: asks the store for the lock, and waits for a holder elsewhere.

use std::{sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until, timeout_at},
};

use super::{Claim, Hold, Miss, WaitsFor, line::Turn};
use crate::store::{
    Acquire, Holder, Key, Op, Pending, Release, Reply, StoreError, StoreErrorKind, Token, Waiting,
    Watch,
};

/// How often a waiter looks for lost announcements and expired locks.
const RECHECK: Duration = Duration::from_millis(200);
/// How long another process may pass a lock among its own waiters before ours claims the next turn.
const STARVATION: Duration = Duration::from_millis(4);

pub(super) struct Front {
    /// Taken when the lock is won, or when clean-up moves to a task.
    turn: Option<Turn>,
    claim: Claim,
    /// An acquire whose answer has not come yet.
    asking: Option<Pending>,
    has_met_holder: bool,
    may_hold_turnstile: bool,
}

/// What came of asking once.
enum Asked {
    Ended(Result<Hold, Miss>),
    Blocked(Holder),
    /// The grant ran out on its way here, and has been undone.
    TooSlow,
}

impl Front {
    pub(super) fn new(turn: Turn, mut claim: Claim) -> Self {
        claim.acquire.waiting = match claim.manner.waits_for {
            WaitsFor::Nobody => Waiting::No,
            WaitsFor::Twin => Waiting::Listening,
            WaitsFor::Anyone => Waiting::InTurn,
        };
        let has_met_holder = turn.has_waited;
        Self { turn: Some(turn), claim, asking: None, has_met_holder, may_hold_turnstile: false }
    }

    pub(super) async fn take_lock(mut self) -> Result<Hold, Miss> {
        if self.claim.manner.waits_for == WaitsFor::Nobody
            && let Asked::Ended(result) = self.ask().await
        {
            return result;
        }
        Box::pin(self.keep_asking()).await
    }

    fn turn(&self) -> &Turn {
        self.turn.as_ref().expect("the turn is only taken as the front ends")
    }

    async fn keep_asking(&mut self) -> Result<Hold, Miss> {
        let store = Arc::clone(&self.turn().locker.store);
        // Watching starts before asking, so that no release falls between the two.
        let watch = store.wakeups().watch(self.claim.acquire.lock);
        let (started, mut slow_grants, mut is_woken) = (Instant::now(), 0, false);
        loop {
            let holder = match self.ask().await {
                Asked::Ended(result) => return result,
                Asked::Blocked(holder) => holder,
                Asked::TooSlow if slow_grants == 2 => {
                    let message =
                        "the store takes longer to grant a lock than the lock lasts; raise ttl";
                    return self.fail(StoreError::new(StoreErrorKind::Timeout, message));
                }
                Asked::TooSlow => {
                    slow_grants += 1;
                    continue;
                }
            };
            self.has_met_holder = true;
            self.turn().wait_for(&holder.note);
            if self.claim.acquire.share.is_some() {
                self.follow(holder.token, &watch, started).await?;
                continue;
            }
            if self.claim.acquire.waiting == Waiting::InTurn && is_woken {
                // Beaten to it once. Racing every release would only slow the winner down.
                self.within_deadline(sleep_until(started + STARVATION)).await?;
            } else {
                self.pause(&watch, started).await?;
            }
            is_woken = true;
            if self.claim.acquire.waiting == Waiting::InTurn && started.elapsed() >= STARVATION {
                self.claim.acquire.waiting = Waiting::Starving;
                self.may_hold_turnstile = true;
            }
        }
    }

    async fn ask(&mut self) -> Asked {
        let asked_at = Instant::now();
        let deadline = self.claim.deadline.filter(|_| self.has_met_holder);
        if deadline.is_some_and(|deadline| asked_at >= deadline) {
            return Asked::Ended(Err(Miss::TimedOut));
        }
        let pending = self.turn().locker.store.submit(Op::Acquire(self.claim.acquire.clone()));
        let pending = self.asking.insert(pending);
        let reply = match deadline {
            None => pending.await,
            Some(deadline) => match Box::pin(timeout_at(deadline, pending)).await {
                Ok(reply) => reply,
                Err(_) => return Asked::Ended(Err(Miss::TimedOut)),
            },
        };
        self.asking = None;

        let acquire = &self.claim.acquire;
        match reply {
            Ok(Reply::Granted { fence, record }) if asked_at.elapsed() < acquire.ttl * 2 / 3 => {
                self.may_hold_turnstile = false;
                let turn = self.turn.take().expect("the turn is only taken as the front ends");
                Asked::Ended(Ok(Hold::granted(turn, acquire, asked_at, fence, record)))
            }
            Ok(Reply::Busy(holder))
                if self.claim.manner.waits_for.includes(&acquire.note, &holder.note) =>
            {
                Asked::Blocked(holder)
            }
            Ok(Reply::Busy(holder)) => {
                self.turn().share_busy(&holder.note);
                Asked::Ended(Err(Miss::Busy(holder.note)))
            }
            // Our own marker is one that a repeated acquire found after its lock had run out.
            Ok(Reply::Found(record)) if acquire.marker() != Some(&record) => {
                self.turn().share_record(&acquire.note, &record);
                Asked::Ended(Err(Miss::Found(record)))
            }
            Ok(_) => match self.turn().locker.store.submit(Op::Release(acquire.undo())).await {
                Ok(_) => {
                    // Only a fresh token is safe from a repeat of that release.
                    self.claim.acquire.token = Token::unique();
                    Asked::TooSlow
                }
                Err(error) => Asked::Ended(self.fail(error)),
            },
            Err(error) => Asked::Ended(self.fail(error)),
        }
    }

    fn fail(&mut self, error: StoreError) -> Result<Hold, Miss> {
        self.turn().share_outage(&error);
        match self.turn.take_if(|_| self.claim.manner.survives_outage) {
            Some(turn) => Ok(Hold::local(turn, &self.claim.acquire, error)),
            None => Err(Miss::Store(error)),
        }
    }

    /// Waits for one attempt to end. `Ok` means that it came to nothing.
    async fn follow(
        &self,
        attempt: Token,
        watch: &Watch<'_>,
        started: Instant,
    ) -> Result<(), Miss> {
        let (turn, lock) = (self.turn(), self.claim.acquire.lock);
        let ending = loop {
            self.pause(watch, started).await?;
            let peek =
                turn.locker.store.submit(Op::Peek { lock, record: Key::answer(lock, attempt) });
            let seen = match self.within_deadline(peek).await? {
                Ok(reply) => reply.into_seen(),
                // The attempt is known to have run, so an outage is no licence to run it again.
                Err(error) => break Miss::Store(error),
            };
            let is_running = seen.holder.is_some_and(|(holder, _)| holder.token == attempt);
            match seen.record.map(|(answer, _)| answer) {
                Some(answer) if !answer.is_empty() => break Miss::Found(answer),
                _ if is_running => {}
                Some(_) => return Ok(()),
                None => break Miss::Vanished,
            }
        };
        turn.share_ending(&ending);
        Err(ending)
    }

    /// Sleeps until a release is announced, or it is time to look anyway.
    async fn pause(&self, watch: &Watch<'_>, started: Instant) -> Result<(), Miss> {
        let interval = match self.turn().locker.store.listen() {
            true => RECHECK,
            false => (started.elapsed() / 4).clamp(Duration::from_millis(1), RECHECK),
        };
        self.within_deadline(tokio::time::timeout(interval, watch.released())).await.map(drop)
    }

    async fn within_deadline<T>(&self, future: impl Future<Output = T>) -> Result<T, Miss> {
        match self.claim.deadline {
            Some(deadline) => timeout_at(deadline, future).await.map_err(|_| Miss::TimedOut),
            None => Ok(future.await),
        }
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        if self.asking.is_none() && !self.may_hold_turnstile {
            return;
        }
        let Some(turn) = self.turn.take() else { return };
        let Acquire { lock, token, .. } = self.claim.acquire;
        let withdraw = Release { key: Key::Turnstile(lock), token, settle: None };
        let withdraw = self.may_hold_turnstile.then_some(Op::Release(withdraw));
        match (self.asking.take(), Handle::try_current()) {
            // The turn passes only once a grant is undone, or the next in line would meet it as a
            // holder, and a double click would run zero times.
            (Some(asking), Ok(runtime)) => {
                let undo = Op::Release(self.claim.acquire.undo());
                runtime.spawn(async move {
                    let is_granted = matches!(asking.await, Ok(Reply::Granted { .. }));
                    for release in is_granted.then_some(undo).into_iter().chain(withdraw) {
                        let _ = turn.locker.store.submit(release).await;
                    }
                });
            }
            _ => drop(withdraw.map(|withdraw| turn.locker.store.submit(withdraw))),
        }
    }
}
