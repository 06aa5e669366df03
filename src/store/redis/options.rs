//! From options to a store.

use super::{RedisStore, discovery::Discovery};
use crate::{
    settings::RedisOptions,
    store::{StoreError, backend_of},
};

impl RedisOptions {
    /// Connects, and proves that a lock can be taken. In a Cluster, one working shard is enough.
    ///
    /// # Errors
    /// If a setting is bad, or Redis cannot be reached or will not grant a lock.
    pub async fn connect(self) -> Result<RedisStore, StoreError> {
        let store = self.connect_lazy()?;
        store.0.subscriber.discovery.clone().find_shards().await?;
        let checks = backend_of(store.clone()).check_shards().await;
        checks.into_iter().reduce(Result::or).unwrap_or(Ok(()))?;
        Ok(store)
    }

    /// Connects on first use, so that the app can start while Redis is down.
    ///
    /// # Errors
    /// If a setting is bad.
    pub fn connect_lazy(self) -> Result<RedisStore, StoreError> {
        self.settings.check()?;
        let discovery = Discovery::new(self.endpoint, &self.settings)?;
        Ok(RedisStore::start(self.settings, discovery))
    }
}
