//! The task behind one connection. It gathers jobs into batches and answers each in time.

use std::{
    collections::VecDeque,
    mem,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesOrdered,
};
use redis::{RedisResult, Value};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{Instant, sleep_until},
};

use super::{
    batch::{Batch, Extras},
    connector::Link,
    job::Job,
    node::Server,
    verdict::{Trouble, Verdict},
};
use crate::store::{Op, StoreError, StoreErrorKind};

/// Past this, a batch saves little more, and Redis may as well start on it while the next is built.
const USUAL_BATCH_JOBS: usize = 64;
/// Keeps one script call short, and well within the 8,000 values that Lua can unpack.
const MAX_BATCH_JOBS: usize = 512;
const MAX_BATCH_BYTES: usize = 256 * 1024;
/// Enough that a distant server's latency is paid once, not once more for the batch ahead.
const MAX_BATCHES: usize = 32;
/// `WAIT`s run one after another, so jobs do better to gather than to queue behind them.
const MAX_CONFIRMED_BATCHES: usize = 2;
const ROLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// 10 ms, doubling up to half a second.
fn backoff(failures: u32) -> Duration {
    Duration::from_millis(5 << failures.clamp(1, 7)).min(Duration::from_millis(500))
}

pub(super) struct Driver {
    server: Arc<Server>,
    timeout: Duration,
    /// A little under the timeout, so that callers hear within it.
    patience: Duration,
    is_for_renewals: bool,

    link: Option<Link>,
    connecting: Option<BoxFuture<'static, Result<Link, StoreError>>>,
    /// Connections since the last that did useful work.
    failures: u32,
    must_load_scripts: bool,
    next_role_check: Instant,

    ready: VecDeque<Job>,
    delayed: Vec<(Instant, Job)>,
    sent: VecDeque<Batch>,
    replies: FuturesOrdered<BoxFuture<'static, RedisResult<Vec<Value>>>>,
    /// When to look next for overdue jobs. One timer serves all of them.
    alarm: Option<Instant>,

    load: Arc<AtomicUsize>,
    /// The part of `load` that has left the inbox.
    counted: usize,
}

impl Driver {
    pub(super) fn new(server: Arc<Server>, load: Arc<AtomicUsize>, is_for_renewals: bool) -> Self {
        Self {
            timeout: server.context.settings.timeout,
            patience: server.context.settings.timeout * 49 / 50,
            server,
            is_for_renewals,
            link: None,
            connecting: None,
            failures: 0,
            must_load_scripts: true,
            next_role_check: Instant::now(),
            ready: VecDeque::new(),
            delayed: Vec::new(),
            sent: VecDeque::new(),
            replies: FuturesOrdered::new(),
            alarm: None,
            load,
            counted: 0,
        }
    }

    pub(super) async fn run(mut self, mut inbox: UnboundedReceiver<Job>) {
        let mut timer = pin!(sleep_until(Instant::now()));
        // Once the node is dropped, its last jobs get one more timeout.
        let mut last_call = None;
        loop {
            self.dispatch();
            if self.recount() == 0 && last_call.is_some() {
                return;
            }
            if let Some(alarm) = self.alarm.filter(|alarm| *alarm != timer.deadline()) {
                timer.as_mut().reset(alarm);
            }
            tokio::select! {
                biased;
                Some(replies) = self.replies.next() => self.land(replies),
                Some(link) = OptionFuture::from(self.connecting.as_mut()) => self.connected(link),
                () = &mut timer, if self.alarm.is_some() => {
                    self.sweep();
                    if last_call.is_some_and(|last_call| Instant::now() >= last_call) {
                        return self.hand_back();
                    }
                    last_call.into_iter().for_each(|last_call| self.wake_by(last_call));
                }
                job = inbox.recv(), if last_call.is_none() => match job {
                    Some(job) => {
                        self.accept(job, Instant::now());
                        // Under load, let the other runnable tasks add their jobs to this batch.
                        if !self.sent.is_empty() {
                            tokio::task::yield_now().await;
                        }
                    }
                    None => self.wake_by(*last_call.insert(Instant::now() + self.timeout * 2)),
                },
            }
            let mut now = None;
            while let Ok(job) = inbox.try_recv() {
                self.accept(job, *now.get_or_insert_with(Instant::now));
            }
        }
    }

    fn accept(&mut self, mut job: Job, now: Instant) {
        job.deadline.get_or_insert(now + self.patience);
        self.counted += 1;
        self.enqueue(job);
    }

    fn enqueue(&mut self, job: Job) {
        if let Some(deadline) = job.deadline.filter(|_| job.is_awaited()) {
            self.wake_by(deadline);
        }
        self.ready.push_back(job);
    }

    fn wake_by(&mut self, time: Instant) {
        self.alarm = Some(self.alarm.map_or(time, |alarm| alarm.min(time)));
    }

    /// Takes the jobs that have left off the lane's load, and returns how many remain.
    fn recount(&mut self) -> usize {
        let sent: usize = self.sent.iter().map(|batch| batch.jobs.len()).sum();
        let held = self.ready.len() + self.delayed.len() + sent;
        self.load.fetch_sub(mem::replace(&mut self.counted, held) - held, Ordering::Relaxed);
        held
    }

    fn dispatch(&mut self) {
        if self
            .link
            .as_ref()
            .is_some_and(|link| self.server.locator.has_left(link.address.as_ref()))
        {
            self.hang_up();
            self.failures = 0;
        }
        while !self.ready.is_empty() {
            let Some(link) = &self.link else { return self.connect() };
            let confirms = self.server.replicas.must_confirm() && !self.is_for_renewals;
            if self.sent.len() >= if confirms { MAX_CONFIRMED_BATCHES } else { MAX_BATCHES } {
                return;
            }
            let mut bytes = 0;
            let fits = |job: &&Job| {
                let had_room = bytes < MAX_BATCH_BYTES;
                bytes += job.payload();
                had_room
            };
            let share = if confirms { MAX_BATCH_JOBS } else { self.ready.len() / 4 };
            let count = self
                .ready
                .iter()
                .take(share.clamp(USUAL_BATCH_JOBS, MAX_BATCH_JOBS))
                .take_while(fits)
                .count();
            let now = Instant::now();
            let extras = Extras {
                load_scripts: mem::take(&mut self.must_load_scripts),
                ask_role: self.server.replicas.is_automatic()
                    && !self.is_for_renewals
                    && now >= self.next_role_check,
                confirm: confirms.then_some(self.timeout / 3),
            };
            if extras.ask_role {
                self.next_role_check = now + ROLE_CHECK_INTERVAL;
            }
            let jobs = self.ready.drain(..count).collect();
            let (batch, pipeline) = Batch::new(jobs, extras, &self.server, link.id);
            let (mut connection, count) = (link.connection.clone(), pipeline.len());
            self.replies.push_back(Box::pin(async move {
                use redis::aio::ConnectionLike;
                connection.req_packed_commands(&pipeline, 0, count).await
            }));
            self.sent.push_back(batch);
            self.wake_by(now + self.timeout);
        }
    }

    fn connect(&mut self) {
        if self.connecting.is_none() {
            let (server, failures) = (Arc::clone(&self.server), self.failures);
            self.failures = failures.saturating_add(1);
            let connect = async move {
                if failures > 0 {
                    tokio::time::sleep(backoff(failures)).await;
                }
                server.context.connector.link(&server.locator).await
            };
            self.connecting = Some(connect.boxed());
        }
    }

    fn connected(&mut self, link: Result<Link, StoreError>) {
        self.connecting = None;
        match link {
            Ok(link) => {
                self.server.replicas.follow(&link);
                self.link = Some(link);
                self.must_load_scripts = true;
                self.next_role_check = Instant::now();
            }
            Err(error) => {
                self.server.suspect();
                for job in mem::take(&mut self.ready) {
                    job.fail(&error).into_iter().for_each(|job| self.reroute(job));
                }
            }
        }
    }

    /// Drops the connection. What it left unanswered goes first on the next one.
    fn hang_up(&mut self) {
        let Some(link) = self.link.take() else { return };
        self.server.suspect();
        self.replies = FuturesOrdered::new();
        for mut job in mem::take(&mut self.sent).into_iter().flat_map(|batch| batch.jobs).rev() {
            job.doubt(link.id);
            job.retry().into_iter().for_each(|job| self.ready.push_front(job));
        }
    }

    fn land(&mut self, replies: RedisResult<Vec<Value>>) {
        let replies = match replies {
            Ok(replies) => replies,
            Err(error) => {
                tracing::warn!(target: "submit_guard", %error, "lost a connection to Redis");
                return self.hang_up();
            }
        };
        let Some(batch) = self.sent.pop_front() else { return };
        #[cfg(feature = "metrics")]
        metrics::histogram!("submit_guard_store_seconds").record(batch.sent_at.elapsed());
        let (server, mut is_primary) = (Arc::clone(&self.server), true);
        batch.land(replies, &server, |job, verdict| match verdict {
            Verdict::Reply(reply) => {
                job.complete(reply).into_iter().for_each(|undo| self.enqueue(undo))
            }
            Verdict::Trouble(trouble, error) => {
                is_primary &= trouble != Trouble::NotPrimary;
                self.recover(job, trouble, error);
            }
        });
        if is_primary { self.failures = 0 } else { self.hang_up() }
    }

    fn recover(&mut self, mut job: Job, trouble: Trouble, error: StoreError) {
        let history = job.history_mut();
        history.tries = history.tries.saturating_add(1);
        history.is_asking = false;
        history.last_error = Some(error.clone());
        // A couple of redirects are routine. More mean that the nodes disagree for now.
        let is_routine = history.tries <= 2;
        match (trouble, self.server.cluster()) {
            (Trouble::Redirect { address, is_final }, Some(cluster)) => {
                if is_final && !is_routine {
                    cluster.refresh_soon();
                    return self.delay(job.retry());
                }
                job.retry()
                    .into_iter()
                    .for_each(|job| cluster.redirect(job, &self.server, &address, is_final));
            }
            (Trouble::ScriptsFlushed, _) => {
                self.must_load_scripts = true;
                if is_routine { self.ready.extend(job.retry()) } else { self.delay(job.retry()) }
            }
            (Trouble::NotPrimary, _) => job.retry().into_iter().for_each(|job| self.reroute(job)),
            (Trouble::Brief, _) => {
                self.server.suspect();
                self.delay(job.retry());
            }
            (Trouble::Lasting, _) => self.delay(job.fail(&error)),
            (Trouble::Permanent | Trouble::Redirect { .. }, _) => {
                let is_release = matches!(job.op, Op::Release(_));
                self.ready.extend(job.fail(&error).filter(|_| !is_release));
            }
        }
    }

    fn delay(&mut self, job: Option<Job>) {
        let Some(job) = job else { return };
        let tries = job.history().map_or(0, |past| past.tries);
        // A caller is waiting on the first few tries, so they stay close together.
        let due = Instant::now() + backoff(if job.is_awaited() { tries.min(3) } else { tries });
        self.wake_by(due);
        self.delayed.push((due, job));
    }

    /// Queues a job wherever its tag belongs by now.
    fn reroute(&mut self, job: Job) {
        match self.server.cluster() {
            Some(cluster) => cluster.push(job),
            None => self.enqueue(job),
        }
    }

    /// Passes a retired Cluster node's jobs on to its successors.
    fn hand_back(mut self) {
        self.hang_up();
        if let Some(cluster) = self.server.cluster() {
            let delayed = self.delayed.into_iter().map(|(_, job)| job);
            self.ready.into_iter().chain(delayed).for_each(|job| cluster.push(job));
        }
    }

    /// Answers overdue jobs, gives up on a silent connection, and sets the next alarm.
    fn sweep(&mut self) {
        let now = Instant::now();
        self.alarm = None;
        if self.sent.front().is_some_and(|batch| batch.sent_at + self.timeout <= now) {
            tracing::warn!(target: "submit_guard", "Redis has gone silent; reconnecting");
            self.hang_up();
        }

        // Jobs that are nearly due go too, so that a stalled queue is swept only now and then.
        let horizon = now + self.timeout / 100;
        let timeout = humantime::format_duration(self.timeout);
        let silence = StoreError::new(
            StoreErrorKind::Timeout,
            format!("Redis did not answer within {timeout}"),
        );
        let mut next = self.sent.front().map(|batch| batch.sent_at + self.timeout);
        let mut expire = |job: &mut Job| {
            let Some(deadline) = job.deadline.filter(|_| job.is_awaited()) else { return };
            if deadline <= horizon {
                let cause = job.history().and_then(|past| past.last_error.as_ref());
                job.answer(Err(cause.unwrap_or(&silence).clone()));
            } else {
                next = Some(next.map_or(deadline, |next| next.min(deadline)));
            }
        };
        self.sent.iter_mut().flat_map(|batch| &mut batch.jobs).for_each(&mut expire);
        self.ready.iter_mut().for_each(&mut expire);
        self.delayed.iter_mut().for_each(|(_, job)| expire(job));
        self.alarm = next;

        self.ready = mem::take(&mut self.ready).into_iter().filter_map(Job::retry).collect();
        for (due, job) in mem::take(&mut self.delayed) {
            match job.retry() {
                Some(job) if due <= now + backoff(1) / 2 => self.reroute(job),
                Some(job) => {
                    self.wake_by(due);
                    self.delayed.push((due, job));
                }
                None => {}
            }
        }
    }
}
