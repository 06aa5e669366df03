//! What a driver does with a job that did not get through.

use tokio::time::Instant;

use super::{Driver, backoff};
use crate::store::{
    Op, StoreError,
    redis::{job::Job, verdict::Trouble},
};

impl Driver {
    pub(super) fn recover(&mut self, mut job: Job, trouble: Trouble, error: StoreError) {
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
    pub(super) fn reroute(&mut self, job: Job) {
        match self.server.cluster() {
            Some(cluster) => cluster.push(job),
            None => self.enqueue(job),
        }
    }

    /// Passes a retired Cluster node's jobs on to its successors.
    pub(super) fn hand_back(mut self) {
        if !self.sent.is_empty() {
            self.hang_up();
        }
        if let Some(cluster) = self.server.cluster() {
            let delayed = self.delayed.into_iter().map(|(_, job)| job);
            self.ready.into_iter().chain(delayed).for_each(|job| cluster.push(job));
        }
    }
}
