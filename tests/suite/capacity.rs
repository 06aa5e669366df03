//! Stores that are full, and answers that a store will not take.

use std::sync::Arc;

use submit_guard::{
    Builder, Config, IdempotencyKey, MemoryStore, OnDuplicate, RedisOptions, Route,
};

use crate::support::*;

/// The policies that have nothing but their record to stop a repeat.
fn without_markers(guard: Builder) -> Builder {
    guard
        .max_stored_response(4 << 20)
        .route(Route::new("/hook").idempotency_key(IdempotencyKey::Required).retry_failed(true))
        .route(Route::new("/form").on_duplicate(OnDuplicate::Replay))
}

fn one_of_each() -> [Submit; 2] {
    [post("/hook", "ann").key("k"), post("/form", "ann")]
}

#[tokio::test]
async fn an_answer_that_redis_has_no_room_for_leaves_finished() {
    let (redis, app) = Pair::start(without_markers).await;
    for submit in one_of_each() {
        let first = app.hold(&submit.clone().answering("bytes=250000")).await;
        let limit = redis.info::<u64>("used_memory").await.unwrap() + 150_000;
        redis.run(&format!("CONFIG SET maxmemory {limit}")).await;
        app.probe.open();
        assert_eq!(first.await.unwrap().body.len(), 250_000);
        redis.run("CONFIG SET maxmemory 0").await;
        assert_eq!(submit.to(app.b).await.gist(), "409 already_submitted");
    }
    assert_eq!((app.probe.runs(), app.probe.events("release_failed")), (2, 0));
}

#[tokio::test]
async fn a_full_redis_takes_a_small_answer_and_replays_it() {
    let (redis, app) = Pair::start(without_markers).await;
    for submit in one_of_each() {
        let first = app.hold(&submit).await;
        redis.run("CONFIG SET maxmemory 1").await;
        app.probe.open();
        first.await.unwrap();
        assert_eq!(submit.to(app.b).await.gist(), "200 replayed");
        redis.run("CONFIG SET maxmemory 0").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_outlasts_its_ttl_while_its_outcome_cannot_be_stored() {
    let (redis, app) =
        Pair::start(|guard| without_markers(guard).ttl(ms(600)).max_wait(ms(50))).await;
    for submit in one_of_each() {
        let first = app.hold(&submit).await;
        redis.run("ACL SETUSER default -psetex").await;
        app.probe.open();
        assert_eq!(first.await.unwrap().gist(), "200");
        pause(1300).await;
        assert!(!redis.keys("*:l:*").await.is_empty());
        redis.run("ACL SETUSER default +psetex").await;
        app.guards[0].shutdown(ms(5000)).await.unwrap();
        assert_eq!(submit.to(app.b).await.gist(), "200 replayed");
    }
}

/// Sends a 2 MB answer through the first store, while other users' answers go the same way.
async fn check_a_bad_answer_fails_alone(url: String, redis: &Redis) {
    let stores = [RedisOptions::url(url).connect().await.unwrap(), redis.store().await];
    let app = Pair::on(stores, without_markers).await;
    let bad = post("/hook", "ann").key("bad");
    let first = bad.clone().answering("bytes=2000000").start(app.a);
    let mut others = Vec::new();
    while others.len() < 20 || app.guards[0].shutdown(ms(0)).await.is_err() {
        let other = post("/hook", &others.len().to_string()).key("k").answering("bytes=9000");
        assert_eq!(other.to(app.a).await.gist(), "200");
        others.push(other);
        assert!(others.len() < 5000, "the bad answer is still being sent");
    }
    assert_eq!(first.await.unwrap().body.len(), 2_000_000);
    // What a closed connection left in the kernel's buffers can still arrive.
    assert!(
        ["409 already_submitted", "200 replayed"].contains(&bad.to(app.b).await.gist().as_str())
    );
    for other in others {
        assert_eq!(other.to(app.b).await.gist(), "200 replayed");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_over_the_servers_limit_fails_alone() {
    let redis = Redis::with("proto-max-bulk-len 1mb").await;
    check_a_bad_answer_fails_alone(redis.url(), &redis).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_too_slow_to_send_fails_alone() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    // The proxy moves 64 KiB at a time.
    proxy.meddle(|meddling| meddling.delay = ms(50));
    check_a_bad_answer_fails_alone(proxy.url(), &redis).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_too_slow_to_read_fails_alone() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let stores = [redis.store().await, RedisOptions::url(proxy.url()).connect().await.unwrap()];
    let app = Pair::on(stores, without_markers).await;
    let large = post("/hook", "ann").key("k").answering("bytes=2000000");
    large.to(app.a).await;
    proxy.meddle(|meddling| meddling.delay = ms(50));
    let repeat = large.start(app.b);
    while !repeat.is_finished() {
        assert_eq!(post("/orders", "bob").to(app.b).await.gist(), "200");
    }
    assert_eq!(repeat.await.unwrap().gist(), "503 store_unavailable");
    assert_eq!(large.to(app.a).await.gist(), "200 replayed");
}

#[tokio::test(start_paused = true)]
async fn in_a_full_memory_store_answers_give_way_and_keys_stay_spent() {
    let probe = Arc::<Probe>::default();
    let config = "store = { url = 'memory', max_memory = '1MiB' }\n\
                  guard = { identity = 'cookie:session', idempotency_key = 'optional', retention = '1h' }";
    let guard = config.parse::<Config>().unwrap().into_builder().await.unwrap().build().unwrap();
    let app = probe.router().layer(guard);
    let pay = |key: usize| post("/pay", "ann").key(&key.to_string()).answering("bytes=250000");
    let mut spent = 0;
    while pay(spent).call(&app).await.status == 200 {
        spent += 1;
        if spent == 10 {
            assert_eq!(pay(0).call(&app).await.gist(), "409 already_submitted");
            assert_eq!(pay(9).call(&app).await.gist(), "200 replayed");
        }
    }
    assert!((2000..5000).contains(&spent), "{spent}");
    assert_eq!(pay(spent).call(&app).await.gist(), "503 store_unavailable");
    for key in 0..spent {
        assert_eq!(pay(key).call(&app).await.gist(), "409 already_submitted");
    }
    assert_eq!(post("/orders", "ann").call(&app).await.gist(), "200", "a lock needs no record");

    pause(3_600_000).await;
    assert_eq!(
        [pay(0).call(&app).await.gist(), pay(0).call(&app).await.gist()],
        ["200", "200 replayed"]
    );
}

#[tokio::test]
async fn an_answer_larger_than_a_memory_store_displaces_no_other() {
    let probe = Arc::<Probe>::default();
    let guard = without_markers(probe.builder(MemoryStore::with_max_memory(100_000)));
    let app = probe.router().layer(guard.build().unwrap());
    let [small, large] = [1000, 250_000]
        .map(|size| post("/hook", "ann").key(&size.to_string()).answering(format!("bytes={size}")));
    for gists in [["200", "200"], ["200 replayed", "409 already_submitted"]] {
        assert_eq!([small.call(&app).await.gist(), large.call(&app).await.gist()], gists);
    }
}
