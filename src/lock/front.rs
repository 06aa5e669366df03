//! The first in line: asks the store for the lock, and waits for a holder elsewhere.

use std::{mem, sync::Arc, time::Duration};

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

pub(super) struct Front<'a> {
    /// Taken when the lock is won, or when clean-up moves to a task.
    turn: Option<Turn>,
    claim: &'a mut Claim,
    /// An acquire whose answer has not come yet.
    asking: Option<Pending>,
    has_met_holder: bool,
    may_hold_turnstile: bool,
}

/// What came of asking once.
enum Asked {
    Ended(Result<Hold, Miss>),
    Blocked(Holder),
    /// The grant ran out on its way here, and must be undone.
    TooSlow,
}

impl<'a> Front<'a> {
    pub(super) fn new(turn: Turn, claim: &'a mut Claim) -> Self {
        claim.acquire.waiting = match claim.manner.waits_for {
            WaitsFor::Nobody => Waiting::No,
            WaitsFor::Twin => Waiting::Listening,
            WaitsFor::Anyone => Waiting::InTurn,
        };
        let has_met_holder = turn.has_waited;
        Self { turn: Some(turn), claim, asking: None, has_met_holder, may_hold_turnstile: false }
    }

    /// Waiting is boxed apart, which keeps the future of every request small.
    pub(super) async fn take_lock(&mut self) -> Result<Hold, Miss> {
        if self.claim.manner.waits_for != WaitsFor::Nobody {
            return Box::pin(self.keep_asking()).await;
        }
        let asked_at = Instant::now();
        let reply = self.ask().await;
        match self.judge(reply, asked_at) {
            Asked::Ended(result) => return result,
            Asked::Blocked(_) | Asked::TooSlow => {}
        }
        Box::pin(async {
            match self.undo().await {
                Ok(()) => self.keep_asking().await,
                Err(error) => self.fail(error),
            }
        })
        .await
    }

    fn turn(&self) -> &Turn {
        self.turn.as_ref().expect("the turn is only taken as the front ends")
    }

    async fn keep_asking(&mut self) -> Result<Hold, Miss> {
        let store = Arc::clone(&self.turn().locker.store);
        // Watching starts before asking, so that no release falls between the two.
        let watch = store.wakeups().watch(self.claim.acquire.lock);
        let started = Instant::now();
        let (mut asked_at, mut was_slow, mut is_woken) = (started, false, false);
        loop {
            // Until a holder has been met, a silent store is an outage and not a long wait.
            let deadline = self.claim.deadline.filter(|_| self.has_met_holder);
            if deadline.is_some_and(|deadline| asked_at >= deadline) {
                return Err(Miss::TimedOut);
            }
            let reply = within(deadline, self.ask()).await?;
            match self.judge(reply, asked_at) {
                Asked::Ended(result) => return result,
                Asked::Blocked(holder) => {
                    let was_beaten = mem::replace(&mut is_woken, true);
                    Box::pin(self.wait_out(holder, &watch, started, was_beaten)).await?;
                }
                Asked::TooSlow => match self.undo().await {
                    Ok(()) if !mem::replace(&mut was_slow, true) => {}
                    Ok(()) => {
                        let message =
                            "the store takes longer to grant a lock than it lasts; raise ttl";
                        return self.fail(StoreError::new(StoreErrorKind::Timeout, message));
                    }
                    Err(error) => return self.fail(error),
                },
            }
            asked_at = Instant::now();
        }
    }

    fn ask(&mut self) -> &mut Pending {
        let pending = self.turn().locker.store.submit(Op::Acquire(self.claim.acquire.clone()));
        self.asking.insert(pending)
    }

    fn judge(&mut self, reply: Result<Reply, StoreError>, asked_at: Instant) -> Asked {
        self.asking = None;
        let acquire = &self.claim.acquire;
        Asked::Ended(match reply {
            Ok(Reply::Granted { fence, record }) if asked_at.elapsed() < acquire.ttl * 2 / 3 => {
                self.may_hold_turnstile = false;
                let turn = self.turn.take().expect("the turn is only taken as the front ends");
                Ok(Hold::granted(turn, acquire, asked_at, fence, record))
            }
            Ok(Reply::Busy(holder)) => {
                if self.claim.manner.waits_for.includes(&acquire.note, &holder.note) {
                    return Asked::Blocked(holder);
                }
                self.turn().share_busy(&holder.note);
                Err(Miss::Busy(holder.note))
            }
            // Our own marker is one that a repeated acquire found after its lock had run out.
            Ok(Reply::Found(record)) if acquire.marker() != Some(&record) => {
                self.turn().share_record(&acquire.note, &record);
                Err(Miss::Found(record))
            }
            Ok(_) => return Asked::TooSlow,
            Err(error) => self.fail(error),
        })
    }

    async fn undo(&mut self) -> Result<(), StoreError> {
        let undo = Op::Release(self.claim.acquire.undo());
        // Only a fresh token is safe from a repeat of that release.
        self.claim.acquire.token = Token::unique();
        self.turn().locker.store.submit(undo).await.map(drop)
    }

    /// Returns when it is worth asking again.
    async fn wait_out(
        &mut self,
        holder: Holder,
        watch: &Watch<'_>,
        started: Instant,
        was_beaten: bool,
    ) -> Result<(), Miss> {
        self.has_met_holder = true;
        self.turn().wait_for(&holder.note);
        if self.claim.acquire.share.is_some() {
            return self.follow(holder.token, watch, started).await;
        }
        let is_patient = self.claim.acquire.waiting == Waiting::InTurn;
        if is_patient && was_beaten {
            // Racing every release would only slow the winner down.
            within(self.claim.deadline, sleep_until(started + STARVATION)).await?;
        } else {
            self.pause(watch, started).await?;
        }
        if is_patient && started.elapsed() >= STARVATION {
            self.claim.acquire.waiting = Waiting::Starving;
            self.may_hold_turnstile = true;
        }
        Ok(())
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
            let seen = match within(self.claim.deadline, peek).await? {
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
        within(self.claim.deadline, tokio::time::timeout(interval, watch.released()))
            .await
            .map(drop)
    }
}

async fn within<T>(deadline: Option<Instant>, future: impl Future<Output = T>) -> Result<T, Miss> {
    match deadline {
        Some(deadline) => timeout_at(deadline, future).await.map_err(|_| Miss::TimedOut),
        None => Ok(future.await),
    }
}

impl Drop for Front<'_> {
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
