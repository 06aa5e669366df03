//! The queue in front of one connection.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify};

use super::{driver::Driver, job::Job, node::Server};
use crate::store::{Op, StoreError, StoreErrorKind};

/// A lane with this many jobs refuses acquires. Other jobs are bounded by the locks held.
const MAX_LOAD: usize = 65_536;

/// Its driver starts with the first job, and ends once this is dropped and the jobs are done.
#[derive(Default)]
pub(super) struct Lane(Arc<Shared>);

/// One mutex, where a channel and a counter would have every request write to five cache lines.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    /// Jobs that the driver has taken and not finished.
    taken: usize,
    has_driver: bool,
    is_closed: bool,
}

impl State {
    fn load(&self) -> usize {
        self.jobs.len() + self.taken
    }
}

impl Lane {
    pub(super) fn load(&self) -> usize {
        self.0.state.lock().load()
    }

    pub(super) fn push(&self, mut job: Job, server: &Arc<Server>, is_renewal: bool) {
        let is_new_acquire = matches!(job.op, Op::Acquire(_)) && job.history().is_none();
        let mut state = self.0.state.lock();
        if is_new_acquire && state.load() >= MAX_LOAD {
            drop(state);
            let message = format!("{MAX_LOAD} operations are already waiting for Redis");
            job.answer(Err(StoreError::new(StoreErrorKind::Overloaded, message)));
            return;
        }
        state.jobs.push(job);
        let is_first = state.jobs.len() == 1;
        let runtime = (!state.has_driver).then(|| Handle::try_current().ok()).flatten();
        state.has_driver |= runtime.is_some();
        drop(state);
        if let Some(runtime) = runtime {
            runtime
                .spawn(Driver::new(Arc::clone(server), is_renewal).run(Inbox(Arc::clone(&self.0))));
        }
        if is_first {
            self.0.changed.notify_one();
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.changed.notify_one();
    }
}

/// The driver's end of a lane.
pub(super) struct Inbox(Arc<Shared>);

impl Inbox {
    /// Completes when there may be something new to collect.
    pub(super) async fn changed(&self) {
        self.0.changed.notified().await;
    }

    /// Swaps the waiting jobs into `empty`, given how many the driver still has.
    /// Returns whether more can come.
    pub(super) fn collect(&self, empty: &mut Vec<Job>, unfinished: usize) -> bool {
        let mut state = self.0.state.lock();
        std::mem::swap(&mut state.jobs, empty);
        state.taken = unfinished + empty.len();
        !state.is_closed
    }
}

impl Drop for Inbox {
    /// If the driver's runtime has ended, the next job starts another.
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.has_driver, state.taken) = (false, 0);
        let orphans = std::mem::take(&mut state.jobs);
        drop(state);
        drop(orphans);
    }
}
