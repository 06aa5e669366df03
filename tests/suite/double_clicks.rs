//! A first click that comes to nothing must not take the second with it.

use futures_util::{StreamExt, stream};
use submit_guard::{Fingerprint, IdempotencyKey, OnDuplicate, RedisStore, Route};

use crate::support::*;

const TRIES: usize = 2000;

/// Two instances, with Redis a millisecond away.
async fn distant_pair() -> (Redis, Proxy, Pair) {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let connect = async || RedisStore::connect(proxy.url()).await.unwrap();
    let app = Pair::on([connect().await, connect().await], |guard| {
        guard
            .fingerprint(Fingerprint::None)
            .route(Route::new("/remember").remember(ms(5000)))
            .route(Route::new("/key").idempotency_key(IdempotencyKey::Required))
            .route(Route::new("/replay").on_duplicate(OnDuplicate::Replay))
    })
    .await;
    proxy.meddle(|meddling| meddling.delay = ms(1));
    (redis, proxy, app)
}

fn click(user: usize) -> Submit {
    let path = ["/reject", "/remember", "/key", "/replay"][user / 2 % 4];
    post(path, &user.to_string()).key("k").body(format!("{user:>2000}"))
}

async fn check_each_ran_once(app: &Pair) {
    for guard in &app.guards {
        guard.shutdown(ms(10_000)).await.unwrap();
    }
    let mut runs = vec![0; TRIES];
    for body in app.probe.log().bodies {
        runs[str::from_utf8(&body).unwrap().trim().parse::<usize>().unwrap()] += 1;
    }
    let wrong: Vec<_> = runs.iter().enumerate().filter(|(_, runs)| **runs != 1).collect();
    assert!(
        wrong.is_empty(),
        "{} users and their runs: {:?}",
        wrong.len(),
        &wrong[..wrong.len().min(20)]
    );
}

#[tokio::test]
async fn a_first_click_that_is_aborted_at_once() {
    let (_redis, _proxy, app) = distant_pair().await;
    let double_click = async |user: usize| {
        // The handler outlasts any delay between the clicks, or both might rightly run.
        let (click, mut random) = (click(user).held(), fastrand::Rng::with_seed(user as u64));
        let first = click.open(app.a, 2000).await;
        pause(random.u64(..3)).await;
        let second = click.start(app.nth(user));
        // Most go while they acquire, and some only once their handler runs.
        pause(if user.is_multiple_of(5) { random.u64(..20) } else { random.u64(..2) }).await;
        drop(first);
        Some(second)
    };
    let mut seconds = Vec::new();
    for round in 0..TRIES / 250 {
        app.probe.close();
        let users = stream::iter(round * 250..(round + 1) * 250);
        seconds.extend(
            users
                .map(double_click)
                .buffered(4)
                .filter_map(std::future::ready)
                .collect::<Vec<_>>()
                .await,
        );
        let is_over = || seconds.iter().filter(|second| second.is_finished()).count();
        eventually("all have run or been refused", async || {
            app.probe.runs() >= seconds.len() || is_over() == seconds.len()
        })
        .await;
        pause(150).await;
        app.probe.open();
        eventually("all are answered", async || is_over() == seconds.len()).await;
    }
    check_each_ran_once(&app).await;
    let detached = app.probe.events("detached");
    assert!((1..TRIES).contains(&detached), "{detached} first clicks ran");
}

#[tokio::test]
async fn a_first_click_that_is_cut_in_mid_upload_after_the_second_has_arrived() {
    let (_redis, _proxy, app) = distant_pair().await;
    let double_click = async |user: usize| {
        let first = click(user).open(app.a, 1000).await;
        pause(5).await;
        let second = click(user).start(app.nth(user));
        pause(10).await;
        drop(first);
        second.await.unwrap();
    };
    stream::iter(0..TRIES).for_each_concurrent(8, double_click).await;
    check_each_ran_once(&app).await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_waits_only_for_a_holder_that_may_yet_come_to_nothing() {
    let (store, probe) = (submit_guard::MemoryStore::new(), std::sync::Arc::<Probe>::default());
    let [here, there] =
        [0; 2].map(|_| probe.router().layer(probe.builder(store.clone()).build().unwrap()));
    let (order, holder) = (post("/orders", "ann").body("whole"), here.clone());
    let held = order.clone().held();
    tokio::spawn(async move { held.call(&holder).await });
    probe.until_runs(1).await;
    for (app, millis) in [(here, 0), (there, 100)] {
        let started = tokio::time::Instant::now();
        let answers = futures_util::future::join_all((0..3).map(|_| order.call(&app))).await;
        assert_eq!((count(&answers, "409 in_flight"), started.elapsed()), (3, ms(millis)));
    }
}
