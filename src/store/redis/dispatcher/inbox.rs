//! The queue from the app's threads to a dispatcher.

use parking_lot::Mutex;
use tokio::{runtime, sync::Notify};

use crate::store::{Op, StoreError, StoreErrorKind, redis::job::Job};

/// A dispatcher with this many jobs refuses acquires. Other jobs are bounded by the locks held.
const MAX_BACKLOG: usize = 65_536;

/// One mutex, where a channel and a counter would have every request write to five cache lines.
#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
    pub(super) changed: Notify,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    /// Jobs that the dispatcher has taken and not finished.
    taken: usize,
    /// The runtime that its dispatcher is on, while it has one.
    runtime: Option<runtime::Id>,
    is_closed: bool,
}

pub(super) enum Pushed {
    Queued,
    /// The pusher is to start a dispatcher on its runtime.
    First,
    /// The dispatcher is on another runtime.
    Refused(Job),
}

impl Inbox {
    /// With `runtime`, the job is taken only for a dispatcher there.
    pub(super) fn push(&self, mut job: Job, runtime: Option<runtime::Id>) -> Pushed {
        let mut state = self.state.lock();
        if runtime.zip(state.runtime).is_some_and(|(here, there)| here != there) {
            return Pushed::Refused(job);
        }
        let is_new_acquire = matches!(job.op, Op::Acquire(..)) && job.history.is_none();
        if is_new_acquire && state.jobs.len() + state.taken >= MAX_BACKLOG {
            drop(state);
            let message = format!("{MAX_BACKLOG} operations are already waiting for Redis");
            job.op.fail(StoreError::new(StoreErrorKind::Overloaded, message));
            return Pushed::Queued;
        }
        state.jobs.push(job);
        let (was_empty, former) =
            (state.jobs.len() == 1, std::mem::replace(&mut state.runtime, runtime));
        drop(state);
        if was_empty {
            self.changed.notify_one();
        }
        if former == runtime { Pushed::Queued } else { Pushed::First }
    }

    pub(super) fn backlog(&self) -> usize {
        let state = self.state.lock();
        state.jobs.len() + state.taken
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// Swaps the waiting jobs into `empty`, given how many the dispatcher still has.
    /// Returns whether more can come.
    pub(super) fn collect(&self, empty: &mut Vec<Job>, unfinished: usize) -> bool {
        let mut state = self.state.lock();
        std::mem::swap(&mut state.jobs, empty);
        state.taken = unfinished + empty.len();
        !state.is_closed
    }

    /// Notes that the dispatcher has gone, and gives back the jobs that it never saw.
    pub(super) fn vacate(&self) -> Vec<Job> {
        let mut state = self.state.lock();
        (state.runtime, state.taken) = (None, 0);
        std::mem::take(&mut state.jobs)
    }
}
