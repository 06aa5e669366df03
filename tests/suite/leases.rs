//! Renewal, expiry and loss of the guard's locks.

use std::{sync::Arc, time::Instant};

use submit_guard::{MemoryStore, OnDuplicate, RedisStore};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_lasts_five_ttls_keeps_its_lock() {
    let (_redis, app) = Pair::start(|guard| guard.ttl(ms(400))).await;
    let first = app.hold(&post("/orders", "ann")).await;
    for _ in 0..20 {
        pause(100).await;
        assert_eq!(post("/orders", "ann").to(app.b).await.gist(), "409 in_flight");
    }
    assert!(app.probe.log().leases[0].is_held());
    app.probe.open();
    assert_eq!(first.await.unwrap().gist(), "200");
    let lease = &app.probe.log().leases[0];
    pause(500).await;
    assert!(!lease.is_held() && !lease.is_lost(), "a released lease is not a lost one");
    assert_eq!(app.probe.events("lease_lost"), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a child process of other tests"]
async fn instance_that_hangs() {
    let [url, kind] = &child_arguments()[..] else { panic!("a URL and a kind") };
    let probe = Arc::<Probe>::default();
    let guard = probe.builder(RedisStore::connect(url).await.unwrap()).ttl(ms(1000));
    let (guard, submit) = match kind.as_str() {
        "keyed" => (
            guard.idempotency_key(submit_guard::IdempotencyKey::Required),
            post("/orders", "ann").key("k"),
        ),
        "replay" => (guard.on_duplicate(OnDuplicate::Replay), post("/orders", "ann")),
        _ => (guard, post("/orders", "ann")),
    };
    let app = probe.router().layer(guard.build().unwrap());
    let announce = async {
        probe.until_runs(1).await;
        tell_parent("running");
    };
    let submit = submit.held();
    tokio::join!(submit.call(&app), announce);
}

/// Another process, whose handler for ann's `/orders` never ends. Its TTL is one second.
pub(crate) fn hanging_instance(redis: &Redis, kind: &str) -> Process {
    let mut instance = Process::of_test("leases::instance_that_hangs", &[&redis.url(), kind]);
    assert_eq!(instance.hear(), "running");
    instance
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_process_frees_its_lock_after_one_ttl() {
    let (redis, app) = Pair::start(|guard| guard).await;
    hanging_instance(&redis, "plain").kill();
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "409 in_flight");
    pause(1010).await;
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_gets_a_killed_holders_lock_soon_after_the_ttl() {
    let (redis, app) = Pair::start(|guard| guard.on_duplicate(OnDuplicate::Queue)).await;
    let mut holder = hanging_instance(&redis, "plain");
    let waiter = post("/orders", "ann").start(app.a);
    pause(150).await;
    holder.kill();
    let killed = Instant::now();
    assert_eq!(waiter.await.unwrap().gist(), "200");
    assert!(killed.elapsed() < ms(1300), "{:?}", killed.elapsed());
}

#[tokio::test]
async fn a_holder_that_lost_its_lock_is_told_and_spares_its_successor() {
    let (redis, app) = Pair::start(|guard| guard.ttl(ms(600))).await;
    let first = post("/orders", "ann").taking(700).start(app.a);
    app.probe.until_runs(1).await;
    redis.run("FLUSHALL").await;
    let _successor = post("/orders", "ann").held().start(app.b);
    app.probe.until_runs(2).await;

    let leases = app.probe.log().leases;
    leases[0].lost().await;
    assert!(leases[0].is_lost() && !leases[0].is_held());
    assert_eq!(first.await.unwrap().gist(), "200");
    assert_eq!(app.probe.events("lease_lost"), 1);
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "409 in_flight");
    assert!(leases[1].is_held());
}

#[tokio::test]
async fn a_loss_that_only_the_release_finds_is_reported() {
    let (redis, app) = Pair::start(|guard| guard).await;
    let first = app.hold(&post("/orders", "ann")).await;
    redis.run("FLUSHALL").await;
    app.probe.open();
    assert_eq!(first.await.unwrap().gist(), "200");
    assert_eq!(app.probe.events("lease_lost"), 1);
    assert!(app.probe.log().leases[0].is_lost());
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_is_ridden_out_and_a_long_one_loses_the_lease() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let app = probe.router().layer(probe.builder(store.clone()).ttl(ms(9000)).build().unwrap());
    let _first = tokio::spawn(async move { post("/orders", "ann").held().call(&app).await });
    probe.until_runs(1).await;
    let lease = probe.log().leases.remove(0);

    store.set_outage(true);
    pause(8800).await;
    store.set_outage(false);
    pause(1000).await;
    assert!(lease.is_held(), "a failed renewal is retried promptly");

    store.set_outage(true);
    let started = tokio::time::Instant::now();
    lease.lost().await;
    assert!((ms(6000)..=ms(9000)).contains(&started.elapsed()), "{:?}", started.elapsed());
    store.set_outage(false);
    pause(1000).await;
    assert!(lease.is_lost(), "a loss is final");
}

#[tokio::test]
async fn a_grant_that_comes_after_its_ttl_does_not_start_the_handler() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let store = RedisStore::connect(proxy.url()).await.unwrap();
    let app = Pair::on([store.clone(), store], |guard| guard.ttl(ms(100))).await;
    proxy.meddle(|meddling| meddling.delay = ms(40));
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "503 store_unavailable");
    assert_eq!(app.probe.runs(), 0);

    let second = post("/orders", "ann").start(app.a);
    pause(60).await;
    proxy.heal();
    assert_eq!(second.await.unwrap().gist(), "200", "one slow grant is asked for again");
}

#[test]
fn a_layer_built_outside_a_runtime_renews_in_each_runtime_that_uses_it() {
    let probe = Arc::<Probe>::default();
    let app = probe.router().layer(probe.builder(MemoryStore::new()).ttl(ms(300)).build().unwrap());
    for _ in 0..2 {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        assert_eq!(
            runtime.unwrap().block_on(post("/orders", "ann").taking(3000).call(&app)).gist(),
            "200"
        );
    }
    assert_eq!(probe.events("lease_lost"), 0);
}
