//! What the guard allocates. `SOAK_SECONDS` lengthens the soak; `scripts/soak` makes it ten minutes.

mod support;

use std::{alloc::System, convert::Infallible, sync::Arc, time::Instant};

use axum::{Router, body::Body, extract::Request, response::Response};
use futures_util::FutureExt;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use submit_guard::{
    Builder, EventKind, IdempotencyKey, Identity, LockError, Locks, MemoryStore, OnDuplicate,
    RedisOptions, Route, Store, StoreErrorKind, SubmitGuardLayer,
};
use support::*;
use tokio::{
    sync::{Mutex, Semaphore},
    task::JoinSet,
};
use tower::{Layer, Service, ServiceExt};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The heap is the whole program's, so tests take turns.
static TURN: Mutex<()> = Mutex::const_new(());

fn bytes_in_use() -> usize {
    let stats = HEAP.stats();
    stats.bytes_allocated.saturating_sub(stats.bytes_deallocated)
}

fn builder(store: impl Store) -> Builder {
    SubmitGuardLayer::builder(store).identity(Identity::cookie("session"))
}

#[tokio::test]
async fn a_get_or_an_excluded_path_allocates_nothing() {
    let _turn = TURN.lock().await;
    let guard = builder(MemoryStore::new()).exclude("/internal/{team}/{*rest}").build().unwrap();
    let mut service = guard.layer(tower::service_fn(async |_: Request| {
        Ok::<_, Infallible>(Response::new(Body::empty()))
    }));
    for submit in [post("/orders", "ann").method("GET"), post("/internal/a/b", "ann")] {
        // The least of several, since the test runner's own threads allocate too.
        let allocations = (0..20).map(|_| {
            let (request, before) = (submit.request(), HEAP.stats().allocations);
            service.call(request).now_or_never().unwrap().unwrap();
            HEAP.stats().allocations - before
        });
        assert_eq!(allocations.min(), Some(0));
    }
}

/// Holds 50,000 requests in their handlers for `millis`, and returns the most bytes used for each.
async fn bytes_for_each_in_flight(guard: Option<SubmitGuardLayer>, millis: u64) -> usize {
    let (entered, exit) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
    let gates = (Arc::clone(&entered), Arc::clone(&exit));
    let app = Router::new().fallback(async move || {
        gates.0.add_permits(1);
        drop(gates.1.acquire().await);
    });
    let app = app.layer(tower::util::option_layer(guard));
    let (before, mut requests) = (bytes_in_use(), JoinSet::new());
    for wave in 0..50 {
        for user in 0..1000 {
            requests
                .spawn(app.clone().oneshot(post("/orders", &format!("{wave}.{user}")).request()));
        }
        tokio::time::timeout(ms(10_000), entered.acquire_many(1000))
            .await
            .unwrap()
            .unwrap()
            .forget();
    }
    let (started, mut most) = (Instant::now(), bytes_in_use());
    while started.elapsed() < ms(millis) {
        pause(5).await;
        most = most.max(bytes_in_use());
    }
    exit.add_permits(1000);
    assert!(
        requests.join_all().await.iter().all(|response| response.as_ref().unwrap().status() == 200)
    );
    (most - before) / 50_000
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_thousand_requests_outlast_their_ttl_in_under_2_kib_each() {
    let (_turn, redis) = (TURN.lock().await, Redis::start().await);
    let guard = builder(redis.store().await).ttl(ms(4000));
    let guard = guard
        .on_event(|event| assert!(!matches!(event.kind, EventKind::LeaseLost)))
        .build()
        .unwrap();
    let ours = bytes_for_each_in_flight(Some(guard.clone()), 5000).await
        - bytes_for_each_in_flight(None, 0).await;
    println!("{ours} bytes for each request in flight");
    assert!(ours < 2048, "{ours}");
    guard.shutdown(ms(5000)).await.unwrap();
    assert_eq!(redis.get::<usize>("DBSIZE").await, 0);
}

#[tokio::test]
async fn a_full_queue_refuses_acquires_and_keeps_releases() {
    let (_turn, redis) = (TURN.lock().await, Redis::start().await);
    let store = RedisOptions::url(redis.url()).timeout(ms(60_000)).connect().await.unwrap();
    let locks = Locks::new(store).with_ttl(ms(600_000)).unwrap();
    let held = locks.lock("held").await.unwrap();
    redis.freeze();
    let mut queued = JoinSet::new();
    for name in 0..65_536 {
        let locks = locks.clone();
        queued.spawn(async move { locks.try_lock(name.to_string()).await.is_ok() });
    }
    let is_full = async || locks.shutdown(ms(0)).await.unwrap_err().operations == 65_536;
    eventually("the queue fills", is_full).await;
    assert!(
        matches!(locks.try_lock("more").await, Err(LockError::Store(e)) if e.kind() == StoreErrorKind::Overloaded)
    );
    drop(held);
    redis.thaw();
    assert!(queued.join_all().await.into_iter().all(|was_granted| was_granted));
    locks.shutdown(ms(20_000)).await.unwrap();
    assert_eq!(redis.keys("*:l:*").await.len(), 0);
}

/// Steady traffic of every policy, from ever new users, until the set is dropped.
async fn steady_load(redis: &Redis, clients: u64) -> JoinSet<()> {
    let guard = builder(RedisOptions::url(redis.url()).timeout(ms(300)).connect().await.unwrap())
        .idempotency_key(IdempotencyKey::Optional)
        .retention(ms(1000))
        .route(Route::new("/queue").on_duplicate(OnDuplicate::Queue))
        .route(Route::new("/replay").on_duplicate(OnDuplicate::Replay).remember(ms(1000)));
    let app = Router::new().fallback(async || "ok").layer(guard.build().unwrap());
    let mut load = JoinSet::new();
    for client in 0..clients {
        let app = app.clone();
        load.spawn(async move {
            let mut ticks = tokio::time::interval(ms(50));
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            for round in 0_u64.. {
                ticks.tick().await;
                // Clients come in pairs that submit the same thing.
                let user = format!("{}.{round}", client / 2);
                let submit =
                    post(["/reject", "/queue", "/replay", "/pay"][round as usize % 4], &user);
                let submit = if round % 4 == 3 { submit.key("k") } else { submit };
                let _ = tokio::time::timeout(
                    ms(if round % 7 == 0 { 1 } else { 1000 }),
                    submit.call(&app),
                )
                .await;
            }
        });
    }
    load
}

/// The most bytes in use, and the most keys, over some seconds.
async fn peaks(millis: u64, keys: impl AsyncFn() -> usize) -> (usize, usize) {
    let (started, mut most) = (Instant::now(), (0, 0));
    while started.elapsed() < ms(millis) {
        pause(37).await;
        most = (most.0.max(bytes_in_use()), most.1.max(keys().await));
    }
    most
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_stays_bounded_while_redis_is_frozen_under_load() {
    let (_turn, redis) = (TURN.lock().await, Redis::start().await);
    let _load = steady_load(&redis, 1000).await;
    pause(500).await;
    redis.freeze();
    let (early, late) = (peaks(2500, async || 0).await.0, peaks(5000, async || 0).await.0);
    assert!(late < early * 5 / 4, "{early} bytes, then {late}");
}

#[tokio::test(flavor = "multi_thread")]
async fn steady_load_leaves_memory_and_keys_flat() {
    let (_turn, redis) = (TURN.lock().await, Redis::start().await);
    let third =
        std::env::var("SOAK_SECONDS").map_or(9, |text| text.parse::<u64>().unwrap()) * 1000 / 3;
    let _load = steady_load(&redis, 300).await;
    let keys = async || redis.get("DBSIZE").await;
    let (first, _, last) =
        (peaks(third, keys).await, peaks(third, keys).await, peaks(third, keys).await);
    println!("peak bytes and keys: {first:?} in the first third, {last:?} in the last");
    assert!(first.1 > 500 && last.1 < first.1 * 3 / 2 && last.0 < first.0 * 5 / 4 + 1_000_000);
}
