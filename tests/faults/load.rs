//! Clients that collide on purpose, reuse keys, and hang up.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use axum::body::Body;
use fastrand::Rng;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::task::JoinSet;

use crate::{checker::Request, support::*};

const CLIENTS: usize = 48;

#[derive(Default)]
struct Progress {
    requests: AtomicU64,
    is_over: AtomicBool,
}

pub(crate) struct Load {
    progress: Arc<Progress>,
    clients: JoinSet<Vec<Request>>,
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

    pub(crate) async fn stop(self) -> Vec<Request> {
        self.progress.is_over.store(true, Relaxed);
        self.clients.join_all().await.into_iter().flatten().collect()
    }
}

async fn client(
    addresses: Arc<Mutex<Vec<SocketAddr>>>,
    progress: Arc<Progress>,
    mut random: Rng,
) -> Vec<Request> {
    let (http, mut requests) =
        (Client::builder(TokioExecutor::new()).build_http::<Body>(), Vec::new());
    while !progress.is_over.load(Relaxed) {
        let (id, user) = (progress.requests.fetch_add(1, Relaxed), random.u8(..24));
        let address = addresses.lock().unwrap()[random.usize(..3)];
        let to = |path: &str| post(&format!("http://{address}{path}"), &user.to_string());
        // The lock that the request should take, and what only its own duplicates have in common.
        let (submit, lock, submission) = match random.u8(..5) {
            0 => (to("/reject"), format!("reject/{user}"), id.to_string()),
            1 => {
                let path = format!("/queue/{}", random.u8(..24));
                (to(&path), path, id.to_string())
            }
            2 => {
                let body = random.u8(..2).to_string();
                (
                    to("/replay").body(body.clone()),
                    format!("replay/{user}"),
                    format!("{user}/{body}"),
                )
            }
            _ => {
                // Users share key names, and each name is in use for a short while.
                let key = (id / 100 + random.u64(..3)).to_string();
                let path = if user % 2 == 0 { "/reject" } else { "/replay" };
                (to(path).key(&key), format!("key/{user}/{key}"), format!("key/{user}/{key}"))
            }
        };
        let sleep = if random.u16(..4000) == 0 { random.u64(..4500) } else { random.u64(..3) };
        let submit = submit.taking(sleep).header("x-request", id.to_string());
        let submit = submit.header("x-lock", lock).header("x-submission", &submission);

        let exchange = async {
            let (head, body) = http.request(submit.request()).await.ok()?.into_parts();
            let body = axum::body::to_bytes(Body::new(body), usize::MAX).await.ok()?;
            Some(Answer { status: head.status.as_u16(), headers: head.headers, body })
        };
        let patience = ms(if random.u8(..50) == 0 { random.u64(..4) } else { 300 });
        requests.push(match tokio::time::timeout(patience, exchange).await.ok().flatten() {
            Some(answer) => {
                let run = (answer.status == 200).then(|| answer.text().to_owned());
                Request { submission, gist: answer.gist(), run }
            }
            None => Request { submission, gist: "no answer".into(), run: None },
        });
        // Failures come fast, and would otherwise make up most of the history.
        if requests.last().is_some_and(|last| last.gist.starts_with(['5', 'n'])) {
            pause(20).await;
        }
    }
    requests
}
