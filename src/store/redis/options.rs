use std::{path::PathBuf, time::Duration};

use super::{RedisStore, Topology};
use crate::{
    settings::{Endpoint, ReplicaAck, StoreSettings},
    store::{StoreError, check_shards},
};

/// Where Redis is and how to use it: the `[store]` section of the config file, in code.
///
/// ```no_run
/// # use submit_guard::RedisOptions;
/// # async fn connect() -> Result<(), submit_guard::StoreError> {
/// let store = RedisOptions::cluster(["redis://10.0.0.1:7000", "redis://10.0.0.2:7000"])
///     .prefix("shop")
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RedisOptions {
    pub(crate) endpoint: Endpoint,
    pub(crate) settings: StoreSettings,
}

impl RedisOptions {
    fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, settings: StoreSettings::default() }
    }

    /// One server: `redis://`, `rediss://` (with the `tls` feature) or `unix://`.
    pub fn url(url: impl Into<String>) -> Self {
        Self::new(Endpoint::Url(url.into()))
    }

    /// A Redis Cluster, by the URLs of some of its nodes. The first URL's scheme and credentials
    /// serve for the nodes that are discovered.
    pub fn cluster(nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Endpoint::Cluster(nodes.into_iter().map(Into::into).collect()))
    }

    /// The primary that these Sentinels know as `master`.
    ///
    /// Credentials in the URLs are the Sentinels' own; give the primary's with [`Self::username`]
    /// and [`Self::password`]. The primary is reached over TLS if the first Sentinel is.
    pub fn sentinel(
        master: impl Into<String>,
        nodes: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let nodes = nodes.into_iter().map(Into::into).collect();
        Self::new(Endpoint::Sentinel { master: master.into(), nodes })
    }

    /// The app's own pool. The store detaches the connections it takes, so the pool keeps its size.
    ///
    /// A pooled connection cannot subscribe, so waiters poll: often at first, then every 200 ms.
    pub fn pool(pool: deadpool_redis::Pool) -> Self {
        Self::new(Endpoint::Pool(pool))
    }

    /// The start of every key and channel. Default: `submit-guard`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// The deadline of one operation, queueing and reconnecting included. Default: 1 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// The deadline of one attempt to connect. Default: 1 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// Connections to each primary for locks and records. Renewals have one more. Default: 1.
    pub fn pool_size(mut self, size: usize) -> Self {
        self.settings.pool_size = size;
        self
    }

    /// When a replica must confirm a lock or a record. Default: whenever there is one.
    pub fn replica_ack(mut self, when: ReplicaAck) -> Self {
        self.settings.replica_ack = when;
        self
    }

    /// The ACL user, in place of the URL's.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.settings.username = Some(username.into());
        self
    }

    /// The password, in place of the URL's. It needs no percent-encoding.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.settings.password = Some(password.into());
        self
    }

    /// The database number, in place of the URL's.
    pub fn database(mut self, database: u32) -> Self {
        self.settings.database = Some(database);
        self
    }

    /// A PEM file of the certificate authorities to trust, in place of the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.ca_file = Some(path.into());
        self
    }

    /// Connects, and proves that a lock can be taken. In a Cluster, one working shard is enough.
    ///
    /// # Errors
    /// If a setting is bad, or Redis cannot be reached or will not grant a lock.
    pub async fn connect(self) -> Result<RedisStore, StoreError> {
        let store = self.connect_lazy()?;
        if let Topology::Cluster(cluster) = &store.0.topology {
            cluster.refresh().await?;
        }
        let checks = check_shards(&*store.0).await;
        checks.into_iter().reduce(Result::or).unwrap_or(Ok(()))?;
        Ok(store)
    }

    /// Connects on first use, so that the app can start while Redis is down.
    ///
    /// # Errors
    /// If a setting is bad.
    pub fn connect_lazy(self) -> Result<RedisStore, StoreError> {
        Ok(RedisStore::new(self.endpoint, self.settings)?)
    }
}
