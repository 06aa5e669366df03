use std::{fmt, path::PathBuf, time::Duration};

use super::{ReplicaAck, SettingError, error::check_duration};

/// Where Redis is.
#[derive(Clone)]
pub(crate) enum Endpoint {
    Url(String),
    Cluster(Vec<String>),
    Sentinel { master: String, nodes: Vec<String> },
    Pool(deadpool_redis::Pool),
}

impl Endpoint {
    /// The setting that gives this endpoint.
    pub(crate) fn setting(&self) -> &'static str {
        match self {
            Self::Url(_) => "url",
            Self::Cluster(_) => "cluster",
            Self::Sentinel { .. } => "sentinel",
            Self::Pool(_) => "pool",
        }
    }
}

/// How to use Redis, wherever it is.
#[derive(Clone)]
pub(crate) struct StoreSettings {
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) pool_size: usize,
    pub(crate) replica_ack: ReplicaAck,
    pub(crate) username: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) database: Option<u32>,
    pub(crate) ca_file: Option<PathBuf>,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            prefix: "submit-guard".into(),
            timeout: Duration::from_secs(1),
            connect_timeout: Duration::from_secs(1),
            pool_size: 1,
            replica_ack: ReplicaAck::default(),
            username: None,
            password: None,
            database: None,
            ca_file: None,
        }
    }
}

impl StoreSettings {
    pub(crate) fn check(&self) -> Result<(), SettingError> {
        check_duration("store.timeout", self.timeout, Duration::from_millis(2))?;
        check_duration("store.connect_timeout", self.connect_timeout, Duration::from_millis(1))?;
        // A brace would become the hash tag, and put every key on one shard.
        let is_plain = |c: char| c.is_ascii_graphic() && !matches!(c, '{' | '}');
        if !(1..=128).contains(&self.prefix.len()) || !self.prefix.chars().all(is_plain) {
            let problem = "use 1 to 128 ASCII characters, with no space or brace";
            return Err(SettingError::new("store.prefix", problem));
        }
        if !(1..=64).contains(&self.pool_size) {
            return Err(SettingError::new("store.pool_size", "out of range; use 1 to 64"));
        }
        Ok(())
    }
}

// URLs and settings hold passwords, so `Debug` lists only what is safe.
impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(self.setting()).finish_non_exhaustive()
    }
}

impl fmt::Debug for StoreSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreSettings")
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .field("connect_timeout", &self.connect_timeout)
            .field("pool_size", &self.pool_size)
            .field("replica_ack", &self.replica_ack)
            .finish_non_exhaustive()
    }
}
