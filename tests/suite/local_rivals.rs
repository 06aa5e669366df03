//! Rivals in one process, while the first of them is still talking to a slow Redis.

use std::{sync::Arc, time::Instant};

use submit_guard::{Builder, IdempotencyKey, MemoryStore, OnDuplicate, RedisStore};
use tower::ServiceExt;

use crate::support::*;

/// Instance `b` reaches Redis through the proxy.
async fn pair(configure: impl Fn(Builder) -> Builder) -> (Redis, Proxy, Pair) {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let stores = [redis.store().await, RedisStore::connect(proxy.url()).await.unwrap()];
    (redis, proxy, Pair::on(stores, configure).await)
}

/// The gists of `submits`, which reach the slow instance in this order and all at once.
async fn queued(app: &Pair, submits: &[Submit]) -> Vec<String> {
    let service = app.probe.router().layer(app.guards[1].clone());
    let answers =
        futures_util::future::join_all(submits.iter().map(|submit| submit.call(&service)));
    answers.await.iter().map(Answer::gist).collect()
}

#[tokio::test]
async fn a_few_trips_answer_all_who_were_already_queued() {
    let (redis, _proxy, app) = pair(|guard| guard.idempotency_key(IdempotencyKey::Optional)).await;
    let (held, finished) = (post("/orders", "ann"), post("/pay", "ann").key("k"));
    finished.to(app.a).await;
    let _holder = app.hold(&held).await;
    let trips = async |submit: &Submit, count, gist| {
        let before = redis.calls("evalsha").await;
        assert_eq!(queued(&app, &vec![submit.clone(); count]).await, vec![gist; count]);
        redis.calls("evalsha").await - before
    };
    assert_eq!(trips(&finished, 200, "200 replayed").await, 2, "the first's, and one for the rest");
    // These also look a few times, in case the holder comes to nothing.
    let refusing = trips(&held, 200, "409 in_flight").await;
    assert!(refusing < 30, "{refusing}");
}

#[tokio::test]
async fn a_record_stops_only_those_queued_with_its_fingerprint() {
    let (_redis, _proxy, app) = pair(|guard| guard.remember(ms(60_000))).await;
    let (same, other) = (post("/orders", "ann"), post("/orders", "ann").body("other"));
    same.to(app.a).await;
    let gists = queued(&app, &[same.clone(), same, other]).await;
    assert_eq!(gists, ["409 already_submitted", "409 already_submitted", "200"]);
}

#[tokio::test]
async fn a_submit_after_an_answer_does_not_inherit_a_stale_refusal() {
    let (redis, proxy, app) = pair(|guard| guard).await;
    let submit = post("/orders", "ann");
    let first = app.hold(&submit).await;
    let before = redis.calls("evalsha").await;
    proxy.meddle(|meddling| meddling.delay = ms(200));
    let second = submit.start(app.b);
    eventually("Redis has refused the second", async || redis.calls("evalsha").await > before)
        .await;
    app.probe.open();
    first.await.unwrap();
    assert_eq!(submit.to(app.b).await.gist(), "200");
    assert_eq!(second.await.unwrap().gist(), "409 in_flight");
}

#[tokio::test]
async fn a_waiter_whose_time_ran_out_before_the_store_answered_never_runs() {
    let (_redis, proxy, app) =
        pair(|guard| guard.on_duplicate(OnDuplicate::Queue).max_wait(ms(20))).await;
    proxy.meddle(|meddling| meddling.delay = ms(50));
    let (started, first) = (Instant::now(), post("/orders", "ann").held().start(app.b));
    pause(10).await;
    assert_eq!(post("/orders", "ann").to(app.b).await.gist(), "409 in_flight");
    assert!(started.elapsed() >= ms(100) && !first.is_finished());
}

#[tokio::test]
async fn a_waiter_keeps_its_deadline_when_the_store_goes_silent() {
    let (_redis, proxy, app) =
        pair(|guard| guard.on_duplicate(OnDuplicate::Queue).max_wait(ms(400))).await;
    let _holder = post("/orders", "ann").held().start(app.b);
    app.probe.until_runs(1).await;
    let waiter = post("/orders", "ann").start(app.b);
    pause(50).await;
    proxy.hold();
    app.probe.open();
    assert_eq!((waiter.await.unwrap().gist().as_str(), app.probe.runs()), ("409 in_flight", 1));
}

#[tokio::test]
async fn a_repeated_acquire_is_not_stopped_by_its_own_marker() {
    for policy in [OnDuplicate::Reject, OnDuplicate::Queue] {
        let (redis, proxy, app) = pair(|guard| {
            guard.idempotency_key(IdempotencyKey::Required).ttl(ms(150)).on_duplicate(policy)
        })
        .await;
        proxy.meddle(|meddling| meddling.drops_replies = true);
        let submit = post("/pay", "ann").key("k").start(app.b);
        let only_marker =
            async || redis.keys("*").await.iter().map(|key| key.contains(":r:")).eq([true]);
        eventually("the lock runs out", only_marker).await;
        proxy.heal();
        proxy.cut();
        assert_eq!(submit.await.unwrap().gist(), "200");
    }
}

#[tokio::test]
async fn a_lost_lock_still_keeps_out_rivals_in_its_own_process() {
    let (redis, _proxy, app) = pair(|guard| guard.ttl(ms(300))).await;
    let _holder = app.hold(&post("/orders", "ann")).await;
    redis.run("FLUSHALL").await;
    app.probe.log().leases[0].lost().await;
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "409 in_flight");
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_left_gives_up_its_place() {
    let probe = Arc::<Probe>::default();
    let guard = probe.builder(MemoryStore::new()).on_duplicate(OnDuplicate::Queue).max_waiters(1);
    let app = probe.router().layer(guard.build().unwrap());
    tokio::spawn(app.clone().oneshot(post("/orders", "ann").held().request()));
    probe.until_runs(1).await;
    for _ in 0..3 {
        assert_eq!(post("/orders", "ann").call(&app).await.gist(), "409 in_flight");
    }
}
