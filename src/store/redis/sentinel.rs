//! Follows the primary that the Sentinels name.

use std::{
    collections::HashMap,
    sync::{Arc, Once, Weak},
    time::Duration,
};

use futures_util::StreamExt;
use redis::{ConnectionAddr, ConnectionInfo, aio::MultiplexedConnection};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{
    address::Place,
    connector::{Failure, Primary, open, subscribe, within},
};
use crate::store::{StoreError, StoreErrorKind};

/// The leader of a failover announces the promotion well before it announces the switch.
const ANNOUNCEMENTS: [&str; 2] = ["+promoted-slave", "+switch-master"];
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A view that nobody has repeated for this long yields to a lower epoch, as after a reset.
const VIEW_LIFETIME: Duration = Duration::from_secs(30);

type Fields = HashMap<String, String>;

pub(super) struct Sentinels {
    master: String,
    nodes: Vec<ConnectionInfo>,
    template: ConnectionInfo,
    timeout: Duration,
    started: Once,
    /// The newest view, or until there is one, the latest failure.
    view: watch::Sender<Result<View, StoreError>>,
}

struct View {
    epoch: u64,
    primary: Place,
    has_replica: bool,
    heard_at: Instant,
}

impl Sentinels {
    pub(super) fn new(
        master: &str,
        nodes: Vec<ConnectionInfo>,
        template: ConnectionInfo,
        timeout: Duration,
    ) -> Arc<Self> {
        let silence = StoreError::new(StoreErrorKind::Unreachable, "no Sentinel has answered");
        let (master, view) = (master.trim().into(), watch::Sender::new(Err(silence)));
        Arc::new(Self { master, nodes, template, timeout, started: Once::new(), view })
    }

    pub(super) async fn primary(self: &Arc<Self>) -> Result<Primary, StoreError> {
        self.started.call_once(|| {
            for node in &self.nodes {
                tokio::spawn(follow(Arc::downgrade(self), node.clone()));
            }
        });
        let _ = timeout(self.timeout / 2, self.view.subscribe().wait_for(Result::is_ok)).await;
        let view = self.view.borrow();
        let View { primary, has_replica, .. } = view.as_ref().map_err(Clone::clone)?;
        Ok(Primary { info: primary.reach_like(&self.template), has_replica: *has_replica })
    }

    pub(super) fn is_primary(&self, address: &ConnectionAddr) -> bool {
        self.view
            .borrow()
            .as_ref()
            .is_ok_and(|view| Some(&view.primary) == Place::of(address).as_ref())
    }

    fn hear(&self, news: Result<View, StoreError>) {
        self.view.send_modify(|known| match (&*known, &news) {
            (Ok(_), Err(_)) => {}
            (Ok(old), Ok(new))
                if new.epoch < old.epoch && old.heard_at.elapsed() < VIEW_LIFETIME => {}
            _ => *known = news,
        });
    }

    async fn ask(&self, connection: &mut MultiplexedConnection) -> Result<View, Failure> {
        // In this order, the address is never older than the epoch.
        let (details, replicas, (host, port)): (Fields, Vec<Fields>, _) = redis::pipe()
            .cmd("SENTINEL")
            .arg(&["MASTER", &self.master])
            .cmd("SENTINEL")
            .arg(&["REPLICAS", &self.master])
            .cmd("SENTINEL")
            .arg(&["GET-MASTER-ADDR-BY-NAME", &self.master])
            .query_async(connection)
            .await?;
        let epoch = details.get("config-epoch").ok_or("no config-epoch")?.parse()?;
        let is_live = |replica: &Fields| {
            let field = |name| replica.get(name).map_or("", String::as_str);
            let is_promoted = field("ip") == host && field("port").parse() == Ok(port);
            field("master-link-status") == "ok" && !field("flags").contains("down") && !is_promoted
        };
        let has_replica = replicas.iter().any(is_live);
        Ok(View { epoch, primary: Place { host, port }, has_replica, heard_at: Instant::now() })
    }
}

/// Reports one Sentinel's view for as long as the store lives.
async fn follow(sentinels: Weak<Sentinels>, node: ConnectionInfo) {
    loop {
        let Err(error) = listen(&sentinels, &node).await else { return };
        let Some(sentinels) = sentinels.upgrade() else { return };
        sentinels.hear(Err(error));
        drop(sentinels);
        sleep(POLL_INTERVAL / 4).await;
    }
}

async fn listen(sentinels: &Weak<Sentinels>, node: &ConnectionInfo) -> Result<(), StoreError> {
    let Some(deadline) = sentinels.upgrade().map(|sentinels| sentinels.timeout) else {
        return Ok(());
    };
    let place = format!("the Sentinel {}", node.addr());
    let mut connection = within(deadline, &place, open(node.clone())).await?;
    let mut subscription =
        within(deadline, &place, subscribe(node.clone(), &ANNOUNCEMENTS)).await.ok();
    while let Some(sentinels) = sentinels.upgrade() {
        sentinels.hear(Ok(within(deadline, &place, sentinels.ask(&mut connection)).await?));
        drop(sentinels);
        match &mut subscription {
            Some(open) => {
                if let Ok(None) = timeout(POLL_INTERVAL, open.on_message().next()).await {
                    let message = format!("{place} closed the connection");
                    return Err(StoreError::new(StoreErrorKind::Unreachable, message));
                }
            }
            None => sleep(POLL_INTERVAL / 4).await,
        }
    }
    Ok(())
}
