//! The one timer behind all of a driver's deadlines and delays.

use std::mem;

use tokio::time::Instant;

use super::{Driver, backoff};
use crate::store::{StoreError, StoreErrorKind, redis::job::Job};

impl Driver {
    pub(super) fn wake_by(&mut self, time: Instant) {
        self.alarm = Some(self.alarm.map_or(time, |alarm| alarm.min(time)));
    }

    /// Answers overdue jobs, gives up on a silent connection, and sets the next alarm.
    pub(super) fn sweep(&mut self) {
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
