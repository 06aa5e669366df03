//! Sees each job through, and keeps the store's leases alive.
//!
//! A store has two dispatchers of one kind. The *resident* runs on the app's runtime, where a job
//! costs no hop between threads. The *keeper* runs on the background thread, so that nothing the
//! app does can stop it. It renews every lease, takes over the resident's jobs when that runtime
//! ends, and serves callers on any other runtime or on none.

mod conclude;
mod inbox;
mod leases;
mod task;

use std::sync::Arc;

use parking_lot::Mutex;

use self::{
    inbox::{Inbox, Pushed},
    leases::Leases,
    task::Dispatcher,
};
use super::{background, connection::Context, discovery::Discovery, job::Job};
use crate::store::Op;

/// Once this is dropped, the last jobs get a little longer.
pub(super) struct Dispatchers {
    shared: Arc<Shared>,
    keeper: Arc<Keeper>,
}

/// The keeper ends after this has been dropped, by the store and by the resident.
struct Keeper(Arc<Shared>);

struct Shared {
    context: Arc<Context>,
    discovery: Discovery,
    leases: Mutex<Leases>,
    resident: Inbox,
    keeper: Inbox,
}

impl Dispatchers {
    pub(super) fn start(context: Arc<Context>, discovery: Discovery) -> Self {
        let (leases, resident, keeper) = Default::default();
        let shared = Arc::new(Shared { context, discovery, leases, resident, keeper });
        background::spawn(Dispatcher::new(&shared, None).run());
        Self { keeper: Arc::new(Keeper(Arc::clone(&shared))), shared }
    }

    pub(super) fn submit(&self, op: Op) {
        let job = Job::new(op);
        let Some(runtime) = background::app_runtime() else {
            return drop(self.shared.keeper.push(job, None));
        };
        match self.shared.resident.push(job, Some(runtime.id())) {
            Pushed::Queued => {}
            Pushed::First => {
                drop(runtime.spawn(Dispatcher::new(&self.shared, Some(&self.keeper)).run()))
            }
            Pushed::Refused(job) => drop(self.shared.keeper.push(job, None)),
        }
    }

    pub(super) fn backlog(&self) -> usize {
        self.shared.resident.backlog() + self.shared.keeper.backlog()
    }
}

impl Drop for Dispatchers {
    fn drop(&mut self) {
        self.shared.resident.close();
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.0.keeper.close();
    }
}
