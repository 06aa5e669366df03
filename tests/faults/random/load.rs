//! Clients that collide on purpose, reuse keys, and hang up.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use axum::body::Body;
use fastrand::Rng;
use futures_util::StreamExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::task::JoinSet;

use crate::{
    app::{Ending, Order, Policy},
    support::*,
};

const CLIENTS: usize = 48;

#[derive(Default)]
struct Progress {
    requests: AtomicU64,
    is_over: AtomicBool,
}

pub(crate) struct Load {
    progress: Arc<Progress>,
    clients: JoinSet<()>,
}

impl Load {
    pub(crate) fn start(addresses: Arc<Mutex<Vec<SocketAddr>>>, random: &mut Rng) -> Self {
        let (progress, mut clients) = (Arc::<Progress>::default(), JoinSet::new());
        for _ in 0..CLIENTS {
            clients.spawn(client(Arc::clone(&addresses), Arc::clone(&progress), random.fork()));
        }
        Self { progress, clients }
    }

    pub(crate) fn requests(&self) -> u64 {
        self.progress.requests.load(Relaxed)
    }

    pub(crate) async fn stop(self) {
        self.progress.is_over.store(true, Relaxed);
        self.clients.join_all().await;
    }
}

fn http() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).build_http()
}

/// The status, if an answer came.
async fn send(http: &Client<HttpConnector, Body>, to: SocketAddr, order: &Order) -> Option<u16> {
    let request = order.submit(&format!("http://{to}")).request();
    let (head, body) = http.request(request).await.ok()?.into_parts();
    axum::body::to_bytes(Body::new(body), usize::MAX).await.ok()?;
    Some(head.status.as_u16())
}

async fn client(addresses: Arc<Mutex<Vec<SocketAddr>>>, progress: Arc<Progress>, mut random: Rng) {
    let http = http();
    while !progress.is_over.load(Relaxed) {
        let id = progress.requests.fetch_add(1, Relaxed);
        let policy = random.choice(Policy::ALL).unwrap();
        // Each key is in use for a short while.
        let content = random.u64(..2) + if policy.is_keyed() { id / 400 } else { 0 };
        let order = Order {
            ending: match random.u8(..200) {
                0 => Ending::Panic,
                1 => Ending::Large,
                2..10 => Ending::Failure,
                10..18 => Ending::NotProcessed,
                18..26 => Ending::Retryable,
                _ => Ending::Success,
            },
            millis: if random.u16(..4000) == 0 { random.u64(..4500) } else { random.u64(..3) },
            ..Order::new(id, policy, random.u8(..24), content)
        };
        let address = addresses.lock().unwrap()[random.usize(..3)];
        let patience = ms(if random.u8(..50) == 0 { random.u64(..4) } else { 300 });
        let status = tokio::time::timeout(patience, send(&http, address, &order)).await;
        // Failures come fast, and would otherwise make up most of the history.
        if status.ok().flatten().is_none_or(|status| status == 503) {
            pause(20).await;
        }
    }
}

/// Sends each submission once more, to see what the store was left with. Those that share a lock
/// go one after another.
pub(crate) async fn last_look(address: SocketAddr, orders: impl Iterator<Item = Order>) {
    let mut by_lock = BTreeMap::<_, BTreeMap<_, _>>::new();
    for order in orders {
        let order = Order::new(order.id + (1 << 40), order.policy, order.user, order.content);
        let order = Order { is_final: true, ..order };
        by_lock.entry(order.lock()).or_default().insert(order.submission(), order);
    }
    let http = &http();
    let look = async |orders: BTreeMap<_, _>| {
        for order in orders.values() {
            send(http, address, order).await.expect("the app answers");
        }
    };
    futures_util::stream::iter(by_lock.into_values()).for_each_concurrent(CLIENTS, look).await;
}
