//! Clients that hang up, handlers that panic, and shutdown.

use std::sync::Arc;

use submit_guard::{IdempotencyKey, MemoryStore, OnDisconnect, OnDuplicate, RedisStore, Route};
use tokio::{runtime::Handle, task::JoinSet};
use tower::ServiceExt;
use tower_http::catch_panic::CatchPanicLayer;
use tracing::Instrument;

use crate::support::*;

#[tokio::test]
async fn a_handler_outlives_its_client_under_the_lock() {
    let (redis, app) = Pair::start(|guard| guard.ttl(ms(500))).await;
    app.hold(&post("/orders", "ann")).await.abort();
    app.probe.until_event("detached").await;
    pause(700).await;
    for instance in [app.a, app.b] {
        assert_eq!(post("/orders", "ann").to(instance).await.gist(), "409 in_flight");
    }
    assert_eq!(app.guards[0].shutdown(ms(30)).await.unwrap_err().locks, 1);

    app.probe.open();
    app.guards[0].shutdown(ms(5000)).await.unwrap();
    assert_eq!((app.probe.log().finished, redis.keys("*").await.len()), (1, 0));
    assert_eq!(post("/orders", "ann").to(app.b).await.gist(), "200");
}

#[tokio::test]
async fn cancel_and_finish_timeout_drop_the_handler_and_free_the_lock() {
    let (_redis, app) = Pair::start(|guard| {
        guard
            .finish_timeout(ms(100))
            .route(Route::new("/cancel").on_disconnect(OnDisconnect::Cancel))
    })
    .await;
    for (path, event) in [("/cancel", "cancelled"), ("/finish", "finish_timed_out")] {
        app.hold(&post(path, "ann")).await.abort();
        app.probe.until_event(event).await;
        app.guards[0].shutdown(ms(5000)).await.unwrap();
        let (log, before) = (app.probe.log(), app.probe.runs() - 1);
        assert_eq!((log.active, log.finished), (0, before / 2));
        assert_eq!(post(path, "ann").to(app.b).await.gist(), "200");
    }
}

#[tokio::test]
async fn a_panic_frees_the_lock_before_it_unwinds() {
    let (redis, probe) = (Redis::start().await, Arc::<Probe>::default());
    let proxy = Proxy::to(redis.port).await;
    let stores = [RedisStore::connect(proxy.url()).await.unwrap(), redis.store().await];
    let guards = stores.map(|store| probe.builder(store).build().unwrap());
    let app = Pair::serving(Arc::clone(&probe), guards, |guard| {
        probe.router().layer(guard).layer(CatchPanicLayer::new())
    });
    let app = app.await;
    proxy.meddle(|meddling| meddling.delay = ms(50));
    assert_eq!(post("/orders", "ann").answering("panic").to(app.a).await.gist(), "500");
    assert_eq!(post("/orders", "ann").to(app.b).await.gist(), "200");
}

#[tokio::test]
async fn a_detached_handler_keeps_its_span() {
    let ((logs, _capture), probe) = (Logs::capture(), Arc::<Probe>::default());
    let handler = async || {
        pause(50).await;
        tracing::info!("order placed");
    };
    let guard = probe.builder(MemoryStore::new()).build().unwrap();
    let app = axum::Router::new().fallback(handler).layer(guard.clone());
    let call =
        app.oneshot(post("/orders", "ann").request()).instrument(tracing::info_span!("request_17"));
    assert!(tokio::time::timeout(ms(5), call).await.is_err());
    guard.shutdown(ms(5000)).await.unwrap();
    assert!(
        logs.text()
            .lines()
            .any(|line| line.contains("request_17") && line.contains("order placed"))
    );
}

#[tokio::test]
async fn a_second_click_takes_over_from_a_first_that_was_abandoned_while_acquiring() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let store = RedisStore::connect(proxy.url()).await.unwrap();
    let app = Pair::on([store.clone(), store], |guard| {
        guard
            .idempotency_key(IdempotencyKey::Optional)
            .route(Route::new("/form").on_duplicate(OnDuplicate::Replay))
    })
    .await;
    proxy.meddle(|meddling| meddling.delay = ms(100));
    for (runs, click) in
        (1..).zip([post("/orders", "ann"), post("/orders", "ann").key("k"), post("/form", "ann")])
    {
        let first = click.start(app.a);
        pause(30).await;
        let second = click.start(app.a);
        pause(30).await;
        first.abort();
        assert_eq!(
            (second.await.unwrap().gist().as_str(), app.probe.runs()),
            ("200", runs),
            "{click:?}"
        );
    }
}

#[tokio::test]
async fn requests_cancelled_at_random_points_leave_nothing_behind() {
    let (redis, probe) = (Redis::start().await, Arc::<Probe>::default());
    let guards = [redis.store().await, redis.store().await].map(|store| {
        let cancel = Route::new("/cancel").on_disconnect(OnDisconnect::Cancel);
        let queue = Route::new("/queue").on_duplicate(OnDuplicate::Queue);
        probe.builder(store).route(cancel).route(queue).build().unwrap()
    });
    let apps = guards.clone().map(|guard| probe.router().layer(guard));
    // Waiting starts each store's subscription, whose tasks stay.
    for (holder, waiter) in [(0, 1), (1, 0)] {
        let (runs, held) = (probe.runs(), post("/queue", "ann").held().request());
        probe.close();
        let holding = tokio::spawn(apps[holder].clone().oneshot(held));
        probe.until_runs(runs + 1).await;
        let waiting = tokio::spawn(apps[waiter].clone().oneshot(post("/queue", "ann").request()));
        eventually("it subscribes", async || redis.subscribers().await > holder).await;
        probe.open();
        assert!(holding.await.is_ok() && waiting.await.is_ok());
    }
    pause(50).await;
    let tasks_at_rest = Handle::current().metrics().num_alive_tasks();

    let mut clients = JoinSet::new();
    for seed in 0..50 {
        let (mut random, apps) = (fastrand::Rng::with_seed(seed), apps.clone());
        clients.spawn(async move {
            for _ in 0..200 {
                let path = ["/finish", "/cancel", "/queue"][random.usize(..3)];
                let request =
                    post(path, &random.u8(..20).to_string()).taking(random.u64(..3)).request();
                let mut call = Box::pin(apps[random.usize(..2)].clone().oneshot(request));
                for _ in 0..random.u8(..6) {
                    if futures_util::FutureExt::now_or_never(&mut call).is_some() {
                        break;
                    }
                    if random.bool() {
                        tokio::task::yield_now().await
                    } else {
                        pause(random.u64(..2)).await
                    }
                }
            }
        });
    }
    clients.join_all().await;

    for guard in &guards {
        guard.shutdown(ms(5000)).await.expect("no table entry or operation is left");
    }
    assert_eq!(redis.keys("*:[^a]:*").await, [""; 0]);
    eventually("the words for waiters expire", async || redis.keys("*").await.is_empty()).await;
    eventually("the tasks end", async || {
        Handle::current().metrics().num_alive_tasks() <= tasks_at_rest
    })
    .await;
    assert!(probe.events("detached") > 100 && probe.events("cancelled") > 100);
    assert!(
        probe.events("admitted") + probe.events("refused") < 9000,
        "many ended while acquiring"
    );
}
