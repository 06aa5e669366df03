//! The jobs that wait for one connection. Whatever has gathered is sent, with no timer.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{Context, Returned, backoff, link::Link, replicas::Replicas};
use crate::store::{
    StoreError,
    redis::{connect::Server, job::Job, protocol::Remedy},
};

/// Past this, a batch saves little more, and Redis may as well start on it while the next is built.
const USUAL_BATCH_JOBS: usize = 64;
/// Keeps one script call short, and well within the 8,000 values that Lua can unpack.
const MAX_BATCH_JOBS: usize = 512;
const MAX_BATCH_BYTES: usize = 256 * 1024;
/// Enough that a distant server's latency is paid once, not once more for the batch ahead.
const MAX_BATCHES: usize = 32;

#[derive(Default)]
pub(super) struct Lane {
    pub(super) ready: VecDeque<Job>,
    state: State,
    /// Connections since the last that reached a primary.
    failures: u32,
    /// Why the last batch was slow, if it was.
    delayed_by: Option<StoreError>,
}

#[derive(Default)]
enum State {
    #[default]
    Closed,
    Opening(BoxFuture<'static, Result<Link, StoreError>>),
    Open(Box<Link>),
}

impl Lane {
    pub(super) fn len(&self) -> usize {
        let State::Open(link) = &self.state else { return self.ready.len() };
        self.ready.len() + link.sent.iter().map(|(_, batch)| batch.jobs.len()).sum::<usize>()
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut task::Context<'_>,
        context: &Arc<Context>,
        server: &Server,
        replicas: &mut Replicas,
    ) -> Poll<Returned> {
        if matches!(&self.state, State::Open(link) if link.successions != replicas.successions) {
            return Poll::Ready(Returned::Unanswered(self.hang_up()));
        }
        self.send(context, replicas);
        match &mut self.state {
            State::Closed if self.ready.is_empty() => return Poll::Pending,
            State::Closed => {
                let (context, server) = (Arc::clone(context), server.clone());
                let (failures, successions) = (self.failures, replicas.successions);
                self.failures = failures.saturating_add(1);
                self.state = State::Opening(Box::pin(async move {
                    if failures > 0 {
                        tokio::time::sleep(backoff(failures)).await;
                    }
                    Link::open(&context, &server, successions).await
                }));
            }
            State::Opening(opening) => match ready!(opening.poll_unpin(cx)) {
                Ok(link) => self.state = State::Open(Box::new(link)),
                Err(error) => return Poll::Ready(Returned::Unsent(self.hang_up(), error)),
            },
            State::Open(link) if link.sent.is_empty() && link.is_closing => {
                self.state = State::Closed
            }
            State::Open(link) if link.sent.is_empty() => return Poll::Pending,
            State::Open(link) => {
                let Some(trip) = ready!(link.poll(cx, replicas)) else {
                    return Poll::Ready(Returned::Unanswered(self.hang_up()));
                };
                self.delayed_by = trip.confirmation.clone().err().map(|trouble| trouble.error);
                if !trip.needs(&Remedy::Reconnect) {
                    self.failures = 0;
                }
                return Poll::Ready(Returned::Replied(trip));
            }
        }
        self.poll(cx, context, server, replicas)
    }

    fn send(&mut self, context: &Context, replicas: &Replicas) {
        let State::Open(link) = &mut self.state else { return };
        let confirms = replicas.must_confirm();
        let most_batches = match () {
            () if link.is_closing => 0,
            // Until the server has answered, its role is unknown, and any batch may be the one
            // that broke the last connection.
            () if self.failures > 0 => 1,
            // `WAIT`s run one after another, so jobs do better to gather than to queue behind one.
            // Valkey 9.1 also stalls on a command that arrives in pieces while it waits.
            () if confirms => 1,
            () => MAX_BATCHES,
        };
        while !self.ready.is_empty() && link.sent.len() < most_batches {
            let share = if confirms { MAX_BATCH_JOBS } else { self.ready.len() / 4 };
            let next = self.ready.iter().take(share.clamp(USUAL_BATCH_JOBS, MAX_BATCH_JOBS));
            let fitting = next.scan(MAX_BATCH_BYTES, |room, job| {
                room.checked_sub(job.weight()).map(|left| *room = left)
            });
            let count = fitting.count().max(1);
            link.send(self.ready.drain(..count).collect(), context, replicas);
        }
    }

    /// Gives back the jobs of a connection that has gone silent.
    pub(super) fn sweep(
        &mut self,
        timeout: Duration,
        expire: impl Fn(&mut Job, Option<&StoreError>),
    ) -> Option<Vec<Job>> {
        let expire = |job: &mut Job| expire(job, self.delayed_by.as_ref());
        self.ready.iter_mut().for_each(expire);
        self.ready.retain_mut(Job::is_needed);
        let State::Open(link) = &mut self.state else { return None };
        link.sent.iter_mut().flat_map(|(_, batch)| &mut batch.jobs).for_each(expire);
        link.sent.front().filter(|(sent_at, _)| sent_at.elapsed() >= timeout)?;
        tracing::warn!(target: "submit_guard", "Redis has gone silent; reconnecting");
        Some(self.hang_up())
    }

    /// Drops the connection, and gives back all jobs in the order they came.
    pub(super) fn hang_up(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        if let State::Open(link) = mem::take(&mut self.state) {
            for (position, (_, mut batch)) in link.sent.into_iter().enumerate() {
                batch.jobs.iter_mut().for_each(|job| job.lose(link.id, position == 0));
                jobs.append(&mut batch.jobs);
            }
        }
        jobs.extend(self.ready.drain(..));
        jobs
    }
}
