//! The store for many processes.
//!
//! An operation becomes a [`Job`] on a lane of the node that owns its tag. The lane's driver sends
//! whatever has gathered as one batch, and sees each job through redirects and reconnects.

mod address;
mod batch;
mod call;
mod cluster;
mod connector;
mod driver;
mod format;
mod job;
mod lane;
mod node;
mod options;
mod replicas;
mod sentinel;
mod subscriber;
mod verdict;

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

pub use self::options::RedisOptions;
use self::{
    cluster::Cluster,
    connector::{Connector, Locator},
    format::Keys,
    job::Job,
    node::Node,
    subscriber::Subscriber,
};
use super::{Backend, Op, Pending, Store, StoreError, Wakeups, sealed};
use crate::settings::{Endpoint, SettingError, StoreSettings};

/// Keeps locks and records in Redis 6.2 or later, or Valkey. Clones share their connections.
///
/// Operations from concurrent requests go out in batches over a few long-lived connections, which
/// reconnect by themselves. Use [`RedisOptions`] for Cluster, Sentinel and other settings.
#[derive(Clone, Debug)]
pub struct RedisStore(Arc<Redis>);

impl RedisStore {
    /// Connects to one server: `redis://`, `rediss://` (with the `tls` feature) or `unix://`.
    ///
    /// # Errors
    /// If the URL is bad, or the server cannot be reached or will not grant a lock.
    pub async fn connect(url: impl Into<String>) -> Result<Self, StoreError> {
        RedisOptions::url(url).connect().await
    }

    /// Takes its few connections from the app's own pool, when it first needs them.
    /// See [`RedisOptions::pool`].
    pub fn from_pool(pool: deadpool_redis::Pool) -> Self {
        Self::assemble(StoreSettings::default(), Locator::Pool(pool))
    }

    fn new(endpoint: Endpoint, settings: StoreSettings) -> Result<Self, SettingError> {
        settings.check()?;
        let locator = Locator::new(endpoint, &settings)?;
        Ok(Self::assemble(settings, locator))
    }

    fn assemble(settings: StoreSettings, locator: Locator) -> Self {
        let context = Arc::new(Context {
            keys: Keys::new(&settings.prefix),
            connector: Connector::new(settings.connect_timeout),
            settings,
        });
        let topology = match locator {
            Locator::Seeds(seeds) => Topology::Cluster(Cluster::new(&context, seeds)),
            locator => Topology::Single(Node::new(&context, locator, None)),
        };
        Self(Arc::new_cyclic(|this| Redis {
            this: this.clone(),
            context,
            topology,
            wakeups: Wakeups::default(),
            subscriber: Subscriber::default(),
        }))
    }
}

impl Store for RedisStore {}

impl sealed::Sealed for RedisStore {
    fn into_backend(self) -> sealed::Erased {
        sealed::Erased(self.0)
    }
}

/// What every part of one store needs. It outlives the store while the last releases drain.
struct Context {
    settings: StoreSettings,
    keys: Keys,
    connector: Connector,
}

enum Topology {
    /// One server, or the primary that Sentinel names.
    Single(Node),
    Cluster(Arc<Cluster>),
}

struct Redis {
    this: Weak<Self>,
    context: Arc<Context>,
    topology: Topology,
    wakeups: Wakeups,
    subscriber: Subscriber,
}

impl Redis {
    /// Finds a server that hears every `PUBLISH`.
    fn any_server(&self) -> Arc<node::Server> {
        match &self.topology {
            Topology::Single(node) => Arc::clone(node.server()),
            Topology::Cluster(cluster) => cluster.any_server(),
        }
    }
}

impl Backend for Redis {
    fn submit(&self, op: Op) -> Pending {
        let (job, pending) = Job::new(op);
        match &self.topology {
            Topology::Single(node) => node.push(job),
            Topology::Cluster(cluster) => cluster.push(job),
        }
        pending
    }

    fn wakeups(&self) -> &Wakeups {
        &self.wakeups
    }

    fn listen(&self) -> bool {
        self.subscriber.listen(&self.this)
    }

    fn timeout(&self) -> Duration {
        self.context.settings.timeout
    }

    fn backlog(&self) -> usize {
        match &self.topology {
            Topology::Single(node) => node.backlog(),
            Topology::Cluster(cluster) => cluster.backlog(),
        }
    }

    fn shard_tags(&self) -> Vec<u16> {
        match &self.topology {
            Topology::Single(_) => vec![0],
            Topology::Cluster(cluster) => cluster.shard_tags(),
        }
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.context.settings.fmt(f)
    }
}
