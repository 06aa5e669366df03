//! Routes each job to the Cluster node that owns its tag.
//!
//! The client's own cluster connection is not used: it sends a pipeline again after an error,
//! which would hide an acquire whose fate is unknown, and it cannot `WAIT` on one node's batch.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{FutureExt, future::select_ok};
use parking_lot::RwLock;
use redis::{ConnectionInfo, FromRedisValue, Value};

use super::{
    Context,
    address::Place,
    connector::{Failure, Locator, Primary, Seeds, open, within},
    job::Job,
    node::{Node, Server},
};
use crate::store::{Name, StoreError};

const REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// Several nodes are asked at once, so that a dead one costs no time.
const NODES_ASKED: usize = 3;

pub(super) struct Cluster {
    context: Arc<Context>,
    seeds: Vec<ConnectionInfo>,
    /// Takes the jobs whose owner is unknown, and learns it from the redirect.
    unplaced: Node,
    routes: RwLock<Routes>,
    is_refreshing: AtomicBool,
    rotation: AtomicUsize,
}

struct Routes {
    /// By tag.
    owners: Vec<Option<Arc<Node>>>,
    nodes: HashMap<Place, Arc<Node>>,
    /// Replicas too: any of them can describe the Cluster.
    members: Vec<Place>,
}

/// One entry of `CLUSTER SLOTS`.
struct SlotRange {
    slots: std::ops::RangeInclusive<u16>,
    /// The primary comes first.
    members: Vec<Place>,
}

impl Cluster {
    pub(super) fn new(context: &Arc<Context>, seeds: Seeds) -> Arc<Self> {
        let owners = vec![None; Name::TAGS.into()];
        Arc::new_cyclic(|this| Self {
            context: Arc::clone(context),
            seeds: seeds.nodes.clone(),
            unplaced: Node::new(context, Locator::Seeds(seeds), Some(this.clone())),
            routes: RwLock::new(Routes { owners, nodes: HashMap::default(), members: Vec::new() }),
            is_refreshing: AtomicBool::new(false),
            rotation: AtomicUsize::new(0),
        })
    }

    pub(super) fn push(self: &Arc<Self>, job: Job) {
        match &self.routes.read().owners[usize::from(job.op.lock().tag)] {
            Some(owner) => owner.push(job),
            None => {
                self.refresh_soon();
                self.unplaced.push(job);
            }
        }
    }

    /// Follows a `MOVED` or an `ASK` that came from `origin`.
    pub(super) fn redirect(
        self: &Arc<Self>,
        mut job: Job,
        origin: &Server,
        to: &str,
        is_final: bool,
    ) {
        self.refresh_soon();
        let origin = match &origin.locator {
            Locator::Fixed(primary) => &primary.info,
            _ => &self.seeds[0],
        };
        let target =
            to.rsplit_once(':').and_then(|(host, port)| place(host, port.parse().ok()?, origin));
        let Some(target) = target else { return self.push(job) };
        let mut routes = self.routes.write();
        let node = self.node(&mut routes.nodes, &target, false);
        if is_final {
            routes.owners[usize::from(job.op.lock().tag)] = Some(Arc::clone(&node));
        }
        job.history_mut().is_asking = !is_final;
        node.push(job);
    }

    pub(super) fn backlog(&self) -> usize {
        self.unplaced.backlog()
            + self.routes.read().nodes.values().map(|node| node.backlog()).sum::<usize>()
    }

    pub(super) fn shard_tags(&self) -> Vec<u16> {
        let routes = self.routes.read();
        let owners = routes.owners.iter().map(|owner| owner.as_ref().map(Arc::as_ptr));
        owners.zip(0..).collect::<HashMap<_, _>>().into_values().collect()
    }

    /// A different one each time, since a message published on any node reaches all.
    pub(super) fn any_server(&self) -> Arc<Server> {
        let routes = self.routes.read();
        let index = self.rotation.fetch_add(1, Ordering::Relaxed) % routes.nodes.len().max(1);
        Arc::clone(routes.nodes.values().nth(index).map_or(&self.unplaced, |node| node).server())
    }

    pub(super) fn refresh_soon(self: &Arc<Self>) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.is_refreshing.swap(true, Ordering::AcqRel)
        {
            let cluster = Arc::clone(self);
            runtime.spawn(async move {
                if let Err(error) = cluster.refresh().await {
                    tracing::debug!(target: "submit_guard", %error, "could not read the Cluster's slots");
                }
                tokio::time::sleep(REFRESH_INTERVAL).await;
                cluster.is_refreshing.store(false, Ordering::Release);
            });
        }
    }

    pub(super) async fn refresh(self: &Arc<Self>) -> Result<(), StoreError> {
        let members = self.routes.read().members.clone();
        // At first only the seeds are known, and any of them may be the one that is up.
        let count = if members.is_empty() { self.seeds.len() } else { NODES_ASKED };
        let members = members.iter().map(|member| member.reach_like(&self.seeds[0]));
        let mut candidates: Vec<_> = members.chain(self.seeds.iter().cloned()).collect();
        let start = self.rotation.fetch_add(1, Ordering::Relaxed) % candidates.len();
        candidates.rotate_left(start);
        let timeout = self.context.settings.connect_timeout;
        let ask = |node: ConnectionInfo| {
            within(timeout, node.addr().to_string(), read_slots(node)).boxed()
        };
        let (ranges, _) = select_ok(candidates.into_iter().take(count).map(ask)).await?;
        self.adopt(&ranges);
        Ok(())
    }

    fn adopt(self: &Arc<Self>, ranges: &[SlotRange]) {
        let mut guard = self.routes.write();
        let routes = &mut *guard;
        for (tag, owner) in (0..).zip(&mut routes.owners) {
            let slot = crc16::State::<crc16::XMODEM>::calculate(&Name::tag_hex(tag)) % 16_384;
            let range = ranges.get(ranges.partition_point(|range| *range.slots.end() < slot));
            let members = range
                .filter(|range| range.slots.contains(&slot))
                .and_then(|range| range.members.split_first());
            *owner = members.map(|(primary, replicas)| {
                self.node(&mut routes.nodes, primary, !replicas.is_empty())
            });
        }
        // A node that owns nothing retires, and its drivers pass their jobs on.
        routes.nodes.retain(|_, node| Arc::strong_count(node) > 1);
        let members: foldhash::HashSet<_> =
            ranges.iter().flat_map(|range| &range.members).collect();
        routes.members = members.into_iter().cloned().collect();
    }

    fn node(
        self: &Arc<Self>,
        nodes: &mut HashMap<Place, Arc<Node>>,
        place: &Place,
        has_replica: bool,
    ) -> Arc<Node> {
        Arc::clone(nodes.entry(place.clone()).or_insert_with(|| {
            let locator = Locator::Fixed(Box::new(Primary {
                info: place.reach_like(&self.seeds[0]),
                has_replica,
            }));
            Arc::new(Node::new(&self.context, locator, Some(Arc::downgrade(self))))
        }))
    }
}

/// A node leaves out its host to mean the one on which it was reached.
fn place(host: &str, port: u16, origin: &ConnectionInfo) -> Option<Place> {
    let host = if host.is_empty() { Place::of(origin.addr())?.host } else { host.into() };
    Some(Place { host, port })
}

/// The ranges in order of their slots.
async fn read_slots(node: ConnectionInfo) -> Result<Vec<SlotRange>, Failure> {
    let mut connection = open(node.clone()).await?;
    let entries: Vec<Value> =
        redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
    let member = |fields: &Value| {
        let [host, port, ..] = fields.as_sequence()? else { return None };
        let host = Option::<String>::from_redis_value_ref(host).ok()?.unwrap_or_default();
        place(&host, u16::from_redis_value_ref(port).ok()?, &node)
    };
    let range = |entry: &Value| {
        let [first, last, members @ ..] = entry.as_sequence()? else { return None };
        let slots =
            u16::from_redis_value_ref(first).ok()?..=u16::from_redis_value_ref(last).ok()?;
        Some(SlotRange { slots, members: members.iter().map(member).collect::<Option<_>>()? })
    };
    let ranges: Option<Vec<_>> = entries.iter().map(range).collect();
    let mut ranges =
        ranges.filter(|ranges| !ranges.is_empty()).ok_or("it lists no usable slots")?;
    ranges.sort_by_key(|range| *range.slots.start());
    Ok(ranges)
}
