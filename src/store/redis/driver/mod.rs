//! The task behind one connection. It gathers jobs into batches and answers each in time.

mod deadlines;
mod recovery;

use std::{collections::VecDeque, mem, pin::pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesOrdered,
};
use redis::{RedisResult, Value, aio::ConnectionLike};
use tokio::time::{Instant, sleep_until};

use super::{
    batch::{Batch, Extras},
    connector::Link,
    job::Job,
    lane::Inbox,
    node::Server,
    verdict::{Trouble, Verdict},
};
use crate::store::StoreError;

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
}

impl Driver {
    pub(super) fn new(server: Arc<Server>, is_for_renewals: bool) -> Self {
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
        }
    }

    pub(super) async fn run(mut self, inbox: Inbox) {
        let mut timer = pin!(sleep_until(Instant::now()));
        // Once the node is dropped, its last jobs get a little longer.
        let (mut arrivals, mut last_call) = (Vec::new(), None);
        loop {
            let is_open = inbox.collect(&mut arrivals, self.unfinished());
            if !arrivals.is_empty() {
                let deadline = Instant::now() + self.patience;
                for mut job in arrivals.drain(..) {
                    job.deadline.get_or_insert(deadline);
                    self.enqueue(job);
                }
            }
            if !is_open {
                let now = Instant::now();
                let last_call = *last_call.get_or_insert(now + self.timeout * 2);
                if self.unfinished() == 0 || now >= last_call {
                    return self.hand_back();
                }
                self.wake_by(last_call);
            }
            self.dispatch();
            if let Some(alarm) = self.alarm.filter(|alarm| *alarm != timer.deadline()) {
                timer.as_mut().reset(alarm);
            }
            tokio::select! {
                biased;
                Some(replies) = self.replies.next() => self.land(replies),
                Some(link) = OptionFuture::from(self.connecting.as_mut()) => self.connected(link),
                () = &mut timer, if self.alarm.is_some() => self.sweep(),
                // Under load, let the other runnable tasks add their jobs to this batch.
                () = inbox.changed() => if !self.sent.is_empty() { tokio::task::yield_now().await },
            }
        }
    }

    fn enqueue(&mut self, job: Job) {
        if let Some(deadline) = job.deadline.filter(|_| job.is_awaited()) {
            self.wake_by(deadline);
        }
        self.ready.push_back(job);
    }

    fn unfinished(&self) -> usize {
        let sent: usize = self.sent.iter().map(|batch| batch.jobs.len()).sum();
        self.ready.len() + self.delayed.len() + sent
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
}
