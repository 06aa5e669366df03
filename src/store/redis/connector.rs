//! Finds servers and opens connections to them.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use deadpool_redis::{Connection, Manager, Pool};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, InfoDict,
    aio::{MultiplexedConnection, PubSub},
};

use super::{address, sentinel::Sentinels};
use crate::{
    settings::{Endpoint, SettingError, StoreSettings},
    store::{StoreError, StoreErrorKind, Token},
};

/// Says where a node's primary is.
pub(super) enum Locator {
    Fixed(Box<Primary>),
    Pool(Pool),
    Sentinel(Arc<Sentinels>),
    /// Any node of a Cluster, until its slots are known.
    Seeds(Seeds),
}

#[derive(Clone)]
pub(super) struct Primary {
    pub(super) info: ConnectionInfo,
    /// Whether Sentinel or the Cluster lists a live replica for it.
    pub(super) has_replica: bool,
}

impl From<ConnectionInfo> for Primary {
    fn from(info: ConnectionInfo) -> Self {
        Self { info, has_replica: false }
    }
}

pub(super) struct Seeds {
    /// Never empty.
    pub(super) nodes: Vec<ConnectionInfo>,
    next: AtomicUsize,
}

impl Seeds {
    pub(super) fn new(nodes: Vec<ConnectionInfo>) -> Self {
        Self { nodes, next: AtomicUsize::new(0) }
    }
}

impl Locator {
    pub(super) fn new(endpoint: Endpoint, settings: &StoreSettings) -> Result<Self, SettingError> {
        let setting = format!("store.{}", endpoint.setting());
        let parse = |url: &String| address::parse(url, &setting, settings);
        let parse_all = |urls: &[String]| match urls {
            [] => Err(SettingError::new(&setting, "list the URL of at least one node")),
            urls => urls.iter().map(parse).collect::<Result<Vec<_>, _>>(),
        };
        let log_in = |info| address::with_login(info, settings);
        Ok(match &endpoint {
            Endpoint::Url(url) => Self::Fixed(Box::new(log_in(parse(url)?).into())),
            Endpoint::Cluster(urls) => {
                let nodes: Vec<_> = parse_all(urls)?.into_iter().map(log_in).collect();
                if nodes.iter().any(|node| node.redis_settings().db() != 0) {
                    return Err(SettingError::new(
                        "store.database",
                        "a Cluster has only database 0",
                    ));
                }
                Self::Seeds(Seeds::new(nodes))
            }
            Endpoint::Sentinel { master, nodes } => {
                let nodes = parse_all(nodes)?;
                let primary = log_in(nodes[0].clone().set_redis_settings(Default::default()));
                Self::Sentinel(Sentinels::new(master, nodes, primary, settings.connect_timeout))
            }
            Endpoint::Pool(pool) => {
                let StoreSettings { username, password, database, ca_file, .. } = settings;
                if username.is_some()
                    || password.is_some()
                    || database.is_some()
                    || ca_file.is_some()
                {
                    let problem = "the pool makes its own connections; \
                                   give it the username, password, database and CA";
                    return Err(SettingError::new(setting, problem));
                }
                Self::Pool(pool.clone())
            }
        })
    }

    /// `None` for the app's own pool, which does not tell.
    pub(super) async fn locate(&self) -> Result<Option<Primary>, StoreError> {
        Ok(Some(match self {
            Self::Fixed(primary) => (**primary).clone(),
            Self::Pool(_) => return Ok(None),
            Self::Sentinel(sentinels) => sentinels.primary().await?,
            Self::Seeds(Seeds { nodes, next }) => {
                nodes[next.fetch_add(1, Ordering::Relaxed) % nodes.len()].clone().into()
            }
        }))
    }

    /// Whether Sentinel has named another primary since `address`.
    pub(super) fn has_left(&self, address: Option<&ConnectionAddr>) -> bool {
        matches!((self, address), (Self::Sentinel(sentinels), Some(old)) if !sentinels.is_primary(old))
    }
}

/// A connection that carries jobs.
pub(super) struct Link {
    pub(super) connection: MultiplexedConnection,
    pub(super) id: Token,
    pub(super) address: Option<ConnectionAddr>,
    pub(super) has_replica: bool,
}

pub(super) struct Connector {
    timeout: Duration,
    has_reported_eviction: AtomicBool,
}

impl Connector {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, has_reported_eviction: AtomicBool::new(false) }
    }

    pub(super) async fn link(&self, locator: &Locator) -> Result<Link, StoreError> {
        let primary = locator.locate().await?;
        let has_replica = primary.as_ref().is_some_and(|primary| primary.has_replica);
        let info = primary.map(|primary| primary.info);
        let address = info.as_ref().map(|info| info.addr().clone());
        let place = address.as_ref().map_or("the pool's address".into(), ToString::to_string);
        let connection = within(self.timeout, place, async {
            let mut connection = match (info, locator) {
                (_, Locator::Pool(pool)) => detach(pool).await?,
                (info, _) => open(info.ok_or("no address")?).await?,
            };
            // This also proves that the server answers: a frozen one still accepts connections.
            match redis::cmd("INFO").arg("memory").query_async(&mut connection).await {
                Ok(info) => self.report_eviction(&info),
                Err(error) if error.code().is_some_and(|code| code != "NOAUTH") => {}
                Err(error) => return Err(error.into()),
            }
            Ok(connection)
        });
        Ok(Link { connection: connection.await?, id: Token::unique(), address, has_replica })
    }

    fn report_eviction(&self, info: &InfoDict) {
        let policy: String = info.get("maxmemory_policy").unwrap_or_else(|| "noeviction".into());
        let is_limited = info.get::<u64>("maxmemory") != Some(0);
        if policy != "noeviction"
            && is_limited
            && !self.has_reported_eviction.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                target: "submit_guard",
                policy,
                "when Redis is full it will evict locks and records, and work may run twice; \
                 set maxmemory-policy to noeviction"
            );
        }
    }
}

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Runs some talk with the server at `place` under a deadline.
pub(super) async fn within<T>(
    timeout: Duration,
    place: impl Display,
    talk: impl Future<Output = Result<T, Failure>>,
) -> Result<T, StoreError> {
    let result = tokio::time::timeout(timeout, talk)
        .await
        .unwrap_or_else(|_| Err("no answer in time".into()));
    result.map_err(|cause| {
        StoreError::new(
            StoreErrorKind::Unreachable,
            format!("cannot use Redis at {place}: {cause}"),
        )
    })
}

pub(super) async fn open(info: ConnectionInfo) -> Result<MultiplexedConnection, Failure> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let pool = Pool::builder(Manager::new_with_config(info, config)?).max_size(1).build()?;
    Ok(Connection::take(pool.get().await?))
}

async fn detach(pool: &Pool) -> Result<MultiplexedConnection, Failure> {
    let mut connection = Connection::take(pool.get().await?);
    // The driver keeps the deadlines, and this one cannot be turned off.
    connection.set_response_timeout(Duration::from_secs(24 * 60 * 60));
    Ok(connection)
}

pub(super) async fn subscribe(info: ConnectionInfo, channels: &[&str]) -> Result<PubSub, Failure> {
    let mut subscription = Client::open(info)?.get_async_pubsub().await?;
    for channel in channels {
        subscription.subscribe(channel).await?;
    }
    Ok(subscription)
}
