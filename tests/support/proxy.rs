use std::{sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

/// What a proxy does to traffic.
#[derive(Clone, Copy, Default)]
pub struct Meddling {
    pub delay: Duration,
    pub drops_replies: bool,
    /// Connections numbered below this keep what the client sent, even after it has hung up.
    pub holds_below: usize,
    /// Connections numbered below this are closed.
    pub cuts_below: usize,
    pub connections: usize,
    pub upstream: u16,
}

/// A loopback TCP proxy in front of one of the test's own servers.
pub struct Proxy {
    pub port: u16,
    meddling: Arc<watch::Sender<Meddling>>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub async fn to(upstream: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let meddling = Arc::new(watch::Sender::new(Meddling { upstream, ..Meddling::default() }));
        let (shared, mut task) = (Arc::clone(&meddling), JoinSet::new());
        task.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let number = shared.borrow().connections;
                shared.send_modify(|meddling| meddling.connections += 1);
                tokio::spawn(relay(client, number, shared.subscribe()));
            }
        });
        Self { port, meddling, _task: task }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn meddle(&self, change: impl FnOnce(&mut Meddling)) {
        self.meddling.send_modify(change);
    }

    pub fn cut(&self) {
        self.meddle(|meddling| meddling.cuts_below = meddling.connections);
    }

    /// The open connections go silent. New ones work.
    pub fn hold(&self) {
        self.meddle(|meddling| meddling.holds_below = meddling.connections);
    }

    pub fn heal(&self) {
        self.meddle(|m| (m.delay, m.drops_replies, m.holds_below) = (Duration::ZERO, false, 0));
    }
}

async fn relay(client: TcpStream, number: usize, mut meddling: watch::Receiver<Meddling>) {
    let upstream = meddling.borrow().upstream;
    let Ok(server) = TcpStream::connect(("127.0.0.1", upstream)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    let requests = pump(from_client, to_server, Some(number), meddling.clone());
    let replies = pump(from_server, to_client, None, meddling.clone());
    tokio::select! {
        _ = async { tokio::join!(requests, replies) } => {}
        _ = meddling.wait_for(|meddling| number < meddling.cuts_below) => {}
    }
}

/// `request_of` is the connection's number, for the direction that carries requests.
async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    request_of: Option<usize>,
    mut meddling: watch::Receiver<Meddling>,
) {
    let (mut buffer, mut has_dropped) = (vec![0; 64 * 1024], false);
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let is_free =
            |meddling: &Meddling| request_of.is_none_or(|number| number >= meddling.holds_below);
        let Ok(now) = meddling.wait_for(is_free).await.map(|now| *now) else { return };
        if !now.delay.is_zero() {
            tokio::time::sleep(now.delay).await;
        }
        // TCP never skips bytes, so after one lost reply the rest are lost too.
        has_dropped |= request_of.is_none() && now.drops_replies;
        if !has_dropped && to.write_all(&buffer[..length]).await.is_err() {
            return;
        }
    }
}
