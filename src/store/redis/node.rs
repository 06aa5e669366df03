//! One primary, and the queues that lead to it.

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicUsize, Ordering},
};

use tokio::{runtime::Handle, sync::mpsc};

use super::{
    Context, cluster::Cluster, connector::Locator, driver::Driver, job::Job, replicas::Replicas,
};
use crate::store::{Op, StoreError, StoreErrorKind};

/// A lane with this many jobs refuses acquires. Other jobs are bounded by the locks held.
const MAX_LOAD: usize = 65_536;

/// What a node's drivers share.
pub(super) struct Server {
    pub(super) context: Arc<Context>,
    pub(super) locator: Locator,
    pub(super) replicas: Replicas,
    pub(super) cluster: Option<Weak<Cluster>>,
}

impl Server {
    pub(super) fn cluster(&self) -> Option<Arc<Cluster>> {
        self.cluster.as_ref()?.upgrade()
    }

    /// Notes that this server may no longer own its slots.
    pub(super) fn suspect(&self) {
        if let Some(cluster) = self.cluster() {
            cluster.refresh_soon();
        }
    }
}

pub(super) struct Node {
    server: Arc<Server>,
    /// The first is for renewals alone, so that they never wait behind a record or a `WAIT`.
    lanes: Box<[Lane]>,
}

/// The queue of one connection. Its driver starts with the first job, and ends after the node.
#[derive(Default)]
struct Lane {
    inbox: OnceLock<mpsc::UnboundedSender<Job>>,
    load: Arc<AtomicUsize>,
}

impl Node {
    pub(super) fn new(
        context: &Arc<Context>,
        locator: Locator,
        cluster: Option<Weak<Cluster>>,
    ) -> Self {
        let replicas = Replicas::new(context.settings.replica_ack);
        Self {
            server: Arc::new(Server { context: Arc::clone(context), locator, replicas, cluster }),
            lanes: (0..=context.settings.pool_size).map(|_| Lane::default()).collect(),
        }
    }

    pub(super) fn server(&self) -> &Arc<Server> {
        &self.server
    }

    pub(super) fn backlog(&self) -> usize {
        self.lanes.iter().map(|lane| lane.load.load(Ordering::Relaxed)).sum()
    }

    pub(super) fn push(&self, mut job: Job) {
        let is_renewal = matches!(job.op, Op::Renew { .. });
        // One tag keeps to one lane, so the operations on a lock stay in order.
        let work_lane = 1 + usize::from(job.op.lock().tag) % (self.lanes.len() - 1);
        let lane = &self.lanes[if is_renewal { 0 } else { work_lane }];

        let is_new_acquire = matches!(job.op, Op::Acquire(_)) && job.history().is_none();
        if is_new_acquire && lane.load.load(Ordering::Relaxed) >= MAX_LOAD {
            let message = format!("{MAX_LOAD} operations are already waiting for Redis");
            job.answer(Err(StoreError::new(StoreErrorKind::Overloaded, message)));
            return;
        }
        let inbox = lane.inbox.get_or_init(|| {
            let (inbox, jobs) = mpsc::unbounded_channel();
            if let Ok(runtime) = Handle::try_current() {
                let (server, load) = (Arc::clone(&self.server), Arc::clone(&lane.load));
                runtime.spawn(Driver::new(server, load, is_renewal).run(jobs));
            }
            inbox
        });
        lane.load.fetch_add(1, Ordering::Relaxed);
        if inbox.send(job).is_err() {
            lane.load.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
