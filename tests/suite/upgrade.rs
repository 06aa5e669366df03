//! A deploy: a build of release 0.1 and this one, on one Redis.

use std::{
    net::SocketAddr,
    process::{Command, Stdio},
    sync::Arc,
};

use submit_guard::Config;
use tokio::task::JoinSet;

use crate::support::*;

const SETTINGS: &str = r#"
    [guard]
    identity = ["cookie:session", "header:x-user"]
    idempotency_key = "optional"
    lock_by = ["identity", "method", "path", "header:x-tenant"]
    [[route]]
    path = "/replay"
    on_duplicate = "replay"
    [[route]]
    path = "/queue"
    on_duplicate = "queue"
"#;

struct Deploy {
    redis: Redis,
    old: SocketAddr,
    new: SocketAddr,
    _instances: (Process, JoinSet<()>),
}

async fn deploy() -> Deploy {
    let (redis, mut tasks) = (Redis::start().await, JoinSet::new());
    let config = format!("store.url = {:?}\n{SETTINGS}", redis.url());
    let mut process = Process::spawn(
        Command::new("target/debug/examples/released").arg(&config).stdout(Stdio::piped()),
    );
    let guard = config.parse::<Config>().unwrap().into_builder().await.unwrap().build().unwrap();
    let new = serve(Arc::<Probe>::default().router().layer(guard), &mut tasks).await;
    Deploy { redis, old: process.hear().parse().unwrap(), new, _instances: (process, tasks) }
}

/// Plain requests, and each kind that this release reads differently.
fn requests(path: &str) -> Vec<Submit> {
    vec![
        post(path, "ann").json("{}"),
        post(path, "ann").header("x-tenant", "1"),
        post(path, "ann").header("x-tenant", "1").header("x-tenant", "2"),
        post(path, "ann").header("content-range", "bytes 0-0/2").header("if-match", "*").body("0"),
        anonymous(path).header("x-user", "a").header("x-user", "b"),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn each_release_replays_what_the_other_stored() {
    let Deploy { redis, old, new, _instances } = deploy().await;
    let keyed = requests("/pay").into_iter().map(|submit| submit.key("k"));
    for submit in keyed.chain([post("/pay", "ann").key("k, k")]).chain(requests("/replay")) {
        for (first, second) in [(old, new), (new, old)] {
            redis.run("FLUSHALL").await;
            let (first, again) = (submit.to(first).await, submit.to(second).await);
            assert_eq!(
                (again.gist().as_str(), &again.body),
                ("200 replayed", &first.body),
                "{submit:?}"
            );
            assert_eq!(again.headers.len(), first.headers.len() + 1, "{again:?}");
        }
    }
    // Behind a proxy that replaces the host, the fingerprint itself has changed.
    let proxied = post("/replay", "ann").header("x-forwarded-host", "www.shop.test");
    for submit in [proxied.clone().key("proxied"), proxied] {
        submit.to(old).await;
        assert_eq!(submit.to(new).await.gist(), "200 replayed");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn both_releases_share_their_locks() {
    let Deploy { redis, old, new, _instances } = deploy().await;
    for (path, key, gist) in [
        ("/reject", None, "409 in_flight"),
        ("/pay", Some("k"), "409 in_flight"),
        ("/replay", None, "200 replayed"),
        ("/queue", Some("k"), "200 replayed"),
    ] {
        for submit in requests(path) {
            let submit = key.iter().fold(submit, |submit, key| submit.key(key));
            for (first, second) in [(old, new), (new, old)] {
                redis.run("FLUSHALL").await;
                let first = submit.clone().taking(250).start(first);
                eventually("it has its lock", async || !redis.keys("*:l:*").await.is_empty()).await;
                assert_eq!(submit.to(second).await.gist(), gist, "{submit:?}");
                assert_eq!(first.await.unwrap().gist(), "200");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_the_old_release_spent_on_a_307_is_free_for_its_target() {
    let Deploy { old, new, _instances, redis: _redis } = deploy().await;
    post("/moved", "ann").key("k").answering(307).to(old).await;
    assert_eq!(post("/target", "ann").key("k").to(new).await.gist(), "200");
}
