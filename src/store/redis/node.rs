//! One primary, and the queues that lead to it.

use std::sync::{Arc, Weak};

use super::{
    Context, cluster::Cluster, connector::Locator, job::Job, lane::Lane, replicas::Replicas,
};
use crate::store::Op;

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
        self.lanes.iter().map(Lane::load).sum()
    }

    pub(super) fn push(&self, job: Job) {
        let is_renewal = matches!(job.op, Op::Renew { .. });
        // One tag keeps to one lane, so the operations on a lock stay in order.
        let work_lane = 1 + usize::from(job.op.lock().tag) % (self.lanes.len() - 1);
        self.lanes[if is_renewal { 0 } else { work_lane }].push(job, &self.server, is_renewal);
    }
}
