//! Answers whose bodies go on after the handler has returned.

use std::net::SocketAddr;

use axum::body::Body;
use http_body_util::BodyExt;
use submit_guard::{Builder, IdempotencyKey, Identity, LockBy, OnDuplicate, Route};

use crate::support::*;

fn policies(guard: Builder) -> Builder {
    guard
        .route(Route::new("/key").idempotency_key(IdempotencyKey::Required))
        .route(Route::new("/replay").on_duplicate(OnDuplicate::Replay))
        .route(Route::new("/small").on_duplicate(OnDuplicate::Replay).max_stored_response(11))
        .route(Route::new("/shared").lock_by([LockBy::Path]))
        .route(Route::new("/hook").identity(Identity::fixed("hook")))
        .route(Route::new("/address").identity(Identity::peer()))
}

/// Returns once the first piece has come, which it must while the second is held back.
async fn begin(app: &Pair, submit: &Submit, kind: &str, at: SocketAddr) -> Body {
    app.probe.close();
    let mut body = send(at, submit.clone().answering(kind).request()).await.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "first ");
    body
}

#[tokio::test]
async fn a_users_lock_lasts_until_the_stream_ends_and_is_free_when_the_client_sees_that() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let slow = submit_guard::RedisStore::connect(proxy.url()).await.unwrap();
    let app = Pair::on([slow, redis.store().await], |guard| guard.ttl(ms(600))).await;
    proxy.meddle(|meddling| meddling.delay = ms(30));
    for kind in ["stream", "sized stream"] {
        let chat = post("/chat", "ann");
        let body = begin(&app, &chat, kind, app.a).await;
        pause(700).await;
        for instance in [app.a, app.b] {
            assert_eq!(chat.to(instance).await.gist(), "409 in_flight");
        }
        app.probe.open();
        assert_eq!(body.collect().await.unwrap().to_bytes(), "second");
        assert_eq!(chat.to(app.b).await.gist(), "200");
    }
    assert_eq!(app.probe.events("lease_lost"), 0);
}

#[tokio::test]
async fn a_stream_is_replayed_if_it_ends_whole_and_fits() {
    let (redis, app) = Pair::start(policies).await;
    for (path, kind, gist) in [
        ("/key", "stream", "200 replayed"),
        ("/key", "sized stream", "200 replayed"),
        ("/key", "broken stream", "409 already_submitted"),
        ("/replay", "stream", "200 replayed"),
        ("/small", "stream", "409 already_submitted"),
    ] {
        let submit = post(path, "ann").key(kind);
        let body = begin(&app, &submit, kind, app.a).await;
        let twin = (path != "/key").then(|| submit.start(app.b));
        if twin.is_some() {
            redis.until_awaited().await;
        }
        app.probe.open();
        assert_eq!(body.collect().await.is_err(), kind == "broken stream");
        for answer in all(twin.into_iter().chain([submit.start(app.b)])).await {
            assert_eq!(answer.gist(), gist, "{path} {kind}");
            assert!(answer.status == 409 || answer.text() == "first second");
        }
    }
    assert_eq!(app.probe.runs(), 5);
}

#[tokio::test]
async fn a_client_that_leaves_a_stream_frees_its_lock() {
    let (_redis, app) = Pair::start(policies).await;
    for (path, gist) in [("/chat", "200"), ("/key", "409 already_submitted")] {
        let submit = post(path, "ann").key("k");
        drop(begin(&app, &submit, "stream", app.a).await);
        app.guards[0].shutdown(ms(5000)).await.unwrap();
        assert_eq!(submit.to(app.b).await.gist(), gist);
    }
}

#[tokio::test]
async fn the_stream_of_a_client_that_left_before_it_began_is_kept_for_the_retry() {
    let (_redis, app) = Pair::start(policies).await;
    let submit = post("/key", "ann").key("k");
    app.hold(&submit.clone().answering("stream")).await.abort();
    app.probe.until_event("detached").await;
    app.probe.open();
    app.guards[0].shutdown(ms(5000)).await.unwrap();
    assert_eq!(submit.to(app.b).await.text(), "first second");
}

#[tokio::test]
async fn a_slow_reader_holds_no_lock_that_users_share() {
    let (_redis, app) = Pair::start(policies).await;
    for path in ["/shared", "/hook", "/address"] {
        let _unread = begin(&app, &post(path, "ann"), "stream", app.a).await;
        assert_eq!(post(path, "bob").to(app.b).await.gist(), "200");
    }
}
