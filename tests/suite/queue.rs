//! `on_duplicate = "queue"`.

use std::{sync::Arc, time::Instant};

use futures_util::future::join_all;
use submit_guard::{Builder, MemoryStore, OnDuplicate, RedisStore};
use tokio::task::JoinSet;
use tower::{Layer, limit::ConcurrencyLimit};

use crate::support::*;

fn queue(guard: Builder) -> Builder {
    guard.on_duplicate(OnDuplicate::Queue)
}

#[tokio::test]
async fn queued_handlers_never_overlap_and_keep_their_order_within_an_instance() {
    let (redis, app) = Pair::start(queue).await;
    let mut submits = vec![app.hold(&post("/orders", "ann").body("0")).await];
    submits.extend(
        (1..40).map(|i| app.enqueue(i % 2, &post("/orders", "ann").body(i.to_string()).taking(2))),
    );
    redis.until_awaited().await;
    app.probe.open();
    assert_eq!(count(&all(submits).await, "200"), 40);

    let log = app.probe.log();
    let order: Vec<usize> =
        log.bodies.iter().map(|body| str::from_utf8(body).unwrap().parse().unwrap()).collect();
    assert_eq!(log.most_active, 1);
    for instance in 0..2 {
        assert!(order.iter().filter(|i| *i % 2 == instance).is_sorted(), "{order:?}");
    }
}

async fn check_a_busy_instance_lets_another_in(stores: [RedisStore; 2]) {
    let app = Pair::on(stores, |guard| queue(guard).max_wait(ms(2000))).await;
    let mut load = JoinSet::new();
    for _ in 0..8 {
        let instance = app.a;
        load.spawn(async move {
            loop {
                post("/orders", "ann").taking(1).to(instance).await;
            }
        });
    }
    for _ in 0..10 {
        app.probe.until_runs(app.probe.runs() + 10).await;
        assert_eq!(post("/orders", "ann").to(app.b).await.gist(), "200");
    }
    assert_eq!(app.probe.log().most_active, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_instance_does_not_shut_out_a_single_waiter() {
    let redis = Redis::start().await;
    check_a_busy_instance_lets_another_in([redis.store().await, redis.store().await]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_works_for_a_user_who_may_not_publish_or_subscribe() {
    let redis = Redis::with("user app on >pw ~* resetchannels +@all -@pubsub").await;
    let url = format!("redis://app:pw@127.0.0.1:{}", redis.port);
    let connect = async || RedisStore::connect(&url).await.unwrap();
    check_a_busy_instance_lets_another_in([connect().await, connect().await]).await;
    assert_eq!(redis.calls("publish").await, 0);
}

#[tokio::test]
async fn a_waiter_that_timed_out_or_whose_client_left_never_runs() {
    let (redis, app) = Pair::start(|guard| queue(guard).max_wait(ms(300))).await;
    let first = app.hold(&post("/orders", "ann")).await;
    let started = Instant::now();
    let late = all((0..6).map(|i| post("/orders", "ann").start(app.nth(i)))).await;
    assert_eq!(count(&late, "409 in_flight"), 6);
    assert!(started.elapsed() >= ms(300));

    let gone: Vec<_> = (0..6).map(|i| app.enqueue(i % 2, &post("/orders", "ann"))).collect();
    gone.iter().for_each(|waiter| waiter.abort());
    assert!(join_all(gone).await.iter().all(Result::is_err), "they left before their time was up");
    app.probe.open();
    first.await.unwrap();
    for guard in &app.guards {
        guard.shutdown(ms(5000)).await.unwrap();
    }
    assert_eq!((app.probe.runs(), redis.keys("*").await.len()), (1, 0));
}

#[tokio::test]
async fn waiters_past_the_limit_are_refused() {
    let (_redis, app) = Pair::start(|guard| queue(guard).max_waiters(3)).await;
    let first = app.hold(&post("/orders", "ann")).await;
    let mut submits = vec![first];
    submits.extend((0..6).map(|i| app.enqueue(i % 2, &post("/orders", "ann"))));
    app.until_full(1, &post("/orders", "ann")).await;
    for instance in [app.a, app.b] {
        let answer = post("/orders", "ann").to(instance).await;
        assert_eq!(
            (answer.gist().as_str(), answer.header("retry-after")),
            ("429 too_many_waiters", Some("1"))
        );
    }
    app.probe.open();
    assert_eq!(count(&all(submits).await, "200"), 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn five_hundred_waiters_all_run_although_the_subscription_is_cut() {
    let (redis, app) = Pair::start(|guard| queue(guard).max_wait(ms(30_000))).await;
    let first = app.hold(&post("/orders", "ann")).await;
    let connections = redis.info::<u32>("connected_clients").await.unwrap();
    let waiters: Vec<_> =
        (0..500).map(|i| app.enqueue(i % 2, &post("/orders", "ann").taking(0))).collect();
    eventually("the other instance subscribes", async || redis.subscribers().await == 1).await;
    let now = redis.info::<u32>("connected_clients").await.unwrap();
    assert!(now <= connections + 3, "waiting opens no more");

    app.probe.open();
    let mut random = fastrand::Rng::with_seed(3);
    while !waiters.iter().all(|waiter| waiter.is_finished()) {
        redis.run("CLIENT KILL TYPE pubsub").await;
        pause(random.u64(..60)).await;
    }
    assert_eq!((first.await.unwrap().status, count(&all(waiters).await, "200")), (200, 500));
    assert_eq!((app.probe.runs(), app.probe.log().most_active), (501, 1));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_holds_no_permit_of_the_inner_service() {
    let probe = Arc::<Probe>::default();
    let guard = queue(probe.builder(MemoryStore::new())).build().unwrap();
    let app = guard.layer(ConcurrencyLimit::new(probe.router(), 2));
    for _ in 0..5 {
        let app = app.clone();
        tokio::spawn(async move { post("/orders", "ann").held().call(&app).await });
        pause(1).await;
    }
    let bob = post("/orders", "bob");
    assert_eq!(tokio::time::timeout(ms(100), bob.call(&app)).await.unwrap().gist(), "200");
    probe.open();
    probe.until_runs(6).await;
}

#[tokio::test(start_paused = true)]
async fn a_release_wakes_a_waiter_elsewhere_at_once() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let [a, b] =
        [0; 2].map(|_| probe.router().layer(queue(probe.builder(store.clone())).build().unwrap()));
    let (slow, quick) = (post("/orders", "ann").taking(1030), post("/orders", "ann"));
    let started = tokio::time::Instant::now();
    let (_, waiter) = tokio::join!(biased; slow.call(&a), quick.call(&b));
    assert_eq!((waiter.text(), started.elapsed()), ("run 2 for session=ann", ms(1030)));
    assert!(store.is_empty());
}
