//! Requests with no identity.

use std::sync::Arc;

use submit_guard::{Anonymous, MemoryStore, OnDuplicate, Route};

use crate::support::*;

fn guest(uri: &str) -> Submit {
    let browser =
        anonymous(uri).header("origin", "https://shop.test").header("user-agent", "Fox/1");
    browser.header("cookie", "theme=dark; lang=fi").form("email=ann@example.com")
}

#[tokio::test]
async fn only_an_identical_request_from_the_same_browser_is_refused() {
    let (_redis, app) = Pair::start(|guard| guard).await;
    let from = |header: &str, address: &str| guest("/signup").header(header, address);
    let same = from("x-forwarded-for", "203.0.113.7, 10.0.0.1");
    let _first = app.hold(&same).await;
    let with = |name: &str, value: &str| same.clone().without(name).header(name, value);
    for rival in [
        same.clone(),
        from("x-forwarded-for", "203.0.113.7:5123").header("x-forwarded-for", "10.0.0.2"),
        from("forwarded", "proto=https;For=\"[::ffff:203.0.113.7]:80\", for=10.0.0.1"),
        from("x-real-ip", "203.0.113.7"),
        with("cookie", "theme=dark").header("cookie", "lang=fi"),
    ] {
        for instance in [app.a, app.b] {
            assert_eq!(rival.to(instance).await.gist(), "409 in_flight", "{rival:?}");
        }
    }
    for other in [
        from("x-forwarded-for", "203.0.113.8, 10.0.0.1"),
        with("user-agent", "Fox/2"),
        with("cookie", "theme=light; lang=fi"),
        with("host", "other.test"),
        guest("/signup?plan=2").header("x-real-ip", "203.0.113.7"),
        same.clone().body("email=bob@example.com"),
        same.clone().method("PUT"),
        same.clone().without("origin"),
    ] {
        assert_eq!(other.to(app.b).await.gist(), "200", "{other:?}");
    }
}

#[tokio::test]
async fn a_guest_is_never_queued_replayed_or_remembered() {
    let (redis, app) = Pair::start(|guard| {
        guard
            .on_duplicate(OnDuplicate::Replay)
            .route(Route::new("/open").anonymous(Anonymous::Pass))
    })
    .await;
    let upload = |boundary| guest("/signup").without("content-type").upload(boundary, "cat");
    let first = [app.hold(&upload("first")).await, app.hold(&guest("/open")).await];
    assert_eq!(upload("second").to(app.b).await.gist(), "409 in_flight", "by the peer's address");
    assert_eq!(guest("/open").to(app.b).await.gist(), "200");
    app.probe.open();
    all(first).await;
    assert_eq!(upload("third").to(app.b).await.gist(), "200");
    assert_eq!((redis.keys("*").await.len(), app.probe.events("anonymous")), (0, 5));
}

#[tokio::test]
async fn a_guest_who_cannot_be_checked_passes_with_the_whole_body() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let app =
        probe.router().layer(probe.builder(store.clone()).max_request_body(100).build().unwrap());
    let known = guest("/signup").header("x-real-ip", "203.0.113.7");
    let malformed =
        known.clone().without("content-type").header("content-type", "multipart/form-data");
    for unchecked in [guest("/signup"), known.clone().body(vec![7; 101]), malformed] {
        let slow = unchecked.taking(20);
        let answers = tokio::join!(slow.call(&app), slow.call(&app));
        assert_eq!((answers.0.status, answers.1.status), (200, 200));
    }
    assert_eq!(probe.log().bodies[2].len(), 101);
    store.set_outage(true);
    assert_eq!(known.call(&app).await.gist(), "200");
}
