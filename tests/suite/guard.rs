//! Who counts as a rival, and who is left alone.

use std::sync::Arc;

use axum::Router;
use submit_guard::{Anonymous, Builder, Identity, LockBy, MemoryStore, Route, Source};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn forty_simultaneous_submits_run_once() {
    let (_redis, app) = Pair::start(|guard| guard).await;
    let submits: Vec<_> =
        (0..40).map(|i| post("/orders", "ann").held().start(app.nth(i))).collect();
    eventually("39 are refused", async || app.probe.events("refused") == 39).await;
    app.probe.open();
    let answers = all(submits).await;
    assert_eq!(
        (count(&answers, "200"), count(&answers, "409 in_flight"), app.probe.runs()),
        (1, 39, 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_submit_after_an_answer_is_never_refused() {
    let (redis, app) = Pair::start(|guard| guard).await;
    for i in 0..1000 {
        assert_eq!(post("/orders", "ann").to(app.nth(i)).await.gist(), "200", "submit {i}");
    }
    assert_eq!(redis.keys("*").await, [""; 0]);
    assert_eq!(redis.calls("publish").await, 0, "nobody waited");
}

#[tokio::test]
async fn the_release_is_acknowledged_before_the_response_leaves() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let slow = submit_guard::RedisStore::connect(proxy.url()).await.unwrap();
    let app = Pair::on([slow, redis.store().await], |guard| guard).await;
    proxy.meddle(|meddling| meddling.delay = ms(100));
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "200");
    assert_eq!(post("/orders", "ann").to(app.b).await.gist(), "200");
}

/// Holds `first`, and checks which other requests run beside it and which are its rivals.
async fn check_rivals(
    configure: impl Fn(Builder) -> Builder,
    first: Submit,
    others: &[Submit],
    rivals: &[Submit],
) {
    let (_redis, app) = Pair::start(configure).await;
    let first = app.hold(&first).await;
    for instance in [app.a, app.b] {
        for other in others {
            assert_eq!(other.to(instance).await.gist(), "200", "{other:?}");
        }
        for rival in rivals {
            assert_eq!(rival.to(instance).await.gist(), "409 in_flight", "{rival:?}");
        }
    }
    app.probe.open();
    assert_eq!(first.await.unwrap().gist(), "200");
}

#[tokio::test]
async fn rivals_share_identity_method_and_decoded_path() {
    let identity = || Identity::cookie("session").or(Identity::header("X-Api-Key"));
    let others = [
        post("/orders/1", "43"),
        post("/orders/2", "42"),
        post("/orders%2F1", "42"),
        post("/orders/1/", "42"),
        post("/orders/1", "42").method("DELETE"),
        post("/orders/1", "42").method("GET"),
        anonymous("/orders/1").header("x-api-key", "42"),
        anonymous("/orders/1").header("cookie", "session2=42; xsession=42; Session=42"),
        post("/orders/1", "42").header("cookie", "session=43"),
    ];
    let rivals = [
        post("/orders/1?_=1767225600", "42"),
        post("/%6Frders/%31", "42"),
        post("/orders/1", "42").body("another body"),
        post("/orders/1", "42").header("x-api-key", "7"),
        post("/orders/1", "42").header("cookie", "session=42"),
        anonymous("/orders/1").header("cookie", b"theme=\xff;  session = \"42\" ;x"),
        anonymous("/orders/1").header("cookie", "theme=dark").header("cookie", "session=42"),
    ];
    check_rivals(|guard| guard.identity(identity()), post("/orders/1", "42"), &others, &rivals)
        .await;
}

#[tokio::test]
async fn identities_that_are_not_utf8_stay_distinct() {
    let user = |cookie: &[u8]| anonymous("/orders").header("cookie", cookie);
    check_rivals(
        |guard| guard,
        user(b"session=\xff"),
        &[user(b"session=\xfe")],
        &[user(b"session=\xff")],
    )
    .await;
    let by_query = |guard: Builder| guard.identity(Identity::query("user id"));
    let [first, other, rival] = ["/?user+id=%FF", "/?user+id=%FE", "/?a&user%20id=%ff"]
        .map(|query| anonymous(&format!("/x{query}")));
    check_rivals(by_query, first, &[other], &[rival]).await;
}

#[tokio::test]
async fn lock_by_chooses_the_rivals() {
    let (ann, bob) = (post("/a", "ann"), post("/a", "bob"));
    let by = |parts: &'static [&str]| {
        move |guard: Builder| {
            guard.lock_by(parts.iter().map(|part| part.parse::<LockBy>().unwrap()))
        }
    };
    let one = std::slice::from_ref;
    check_rivals(by(&["identity"]), ann.clone(), one(&bob), &[post("/b", "ann").method("PUT")])
        .await;
    check_rivals(by(&["path"]), ann.clone(), &[post("/b", "ann")], &[bob.clone(), anonymous("/a")])
        .await;
    check_rivals(
        by(&["identity", "query"]),
        post("/a?n=1", "ann"),
        &[post("/a?n=2", "ann")],
        &[post("/b?n=1", "ann")],
    )
    .await;
    check_rivals(
        by(&["identity", "body"]),
        ann.clone().body("1"),
        &[ann.clone().body("2")],
        &[ann.clone().body("1")],
    )
    .await;
    check_rivals(
        by(&["header:x-sku"]),
        ann.clone(),
        &[ann.clone().header("x-sku", "1")],
        &[bob.clone().header("x-sku", "")],
    )
    .await;
    let others = [bob.clone().form("item=cup"), bob.clone().form("items=teapot")];
    let rivals = [bob.clone().form("n=1&item=tea%70ot"), bob.clone().upload("b", "bytes")];
    check_rivals(by(&["form:item"]), ann.clone().form("item=teapot"), &others, &rivals).await;
    let sku = |number: &str| bob.clone().json(format!(r#"{{"cart": [{{"a/b": {number}}}]}}"#));
    let (first, near) = (sku("90071992547409931234"), sku("90071992547409931235"));
    check_rivals(by(&["json:/cart/0/a~1b"]), first, &[near], &[sku("\"90071992547409931234\"")])
        .await;
}

#[tokio::test]
async fn a_route_locks_by_its_parameter() {
    let route = || Route::new("/items/{id}/{action}").lock_by([Source::param("id")]);
    let rivals = [post("/items/%37/hold", "bob")];
    check_rivals(
        |guard| guard.route(route()),
        post("/items/7/buy", "ann"),
        &[post("/items/8/buy", "ann")],
        &rivals,
    )
    .await;
}

#[tokio::test]
async fn peers_and_fixed_names_are_identities() {
    for identity in [Identity::peer(), Identity::fixed("hook")] {
        let configure = |guard: Builder| guard.identity(identity.clone());
        check_rivals(configure, anonymous("/a"), &[anonymous("/b")], &[post("/a", "bob")]).await;
    }
}

#[tokio::test]
async fn the_same_path_under_two_nested_routers_is_two_paths() {
    let (redis, probe) = (Redis::start().await, Arc::<Probe>::default());
    let stores = [redis.store().await, redis.store().await];
    let guards = stores.map(|store| probe.builder(store).exclude("/us/open").build().unwrap());
    let app = Pair::serving(Arc::clone(&probe), guards, |guard| {
        let region = probe.router().layer(guard);
        Router::new().nest("/eu", region.clone()).nest("/us", region)
    });
    let app = app.await;
    let _first = app.hold(&post("/eu/orders", "ann")).await;
    assert_eq!(post("/us/orders", "ann").to(app.b).await.gist(), "200");
    assert_eq!(post("/eu/orders", "ann").to(app.b).await.gist(), "409 in_flight");
    post("/us/open", "ann").to(app.b).await;
    assert_eq!(probe.events("admitted"), 2, "exclusions name the full path");
}

#[tokio::test]
async fn unguarded_requests_and_local_rivals_never_touch_redis() {
    let (redis, app) = Pair::start(|guard| {
        let skips = |request: &axum::http::request::Parts| request.headers.contains_key("x-skip");
        let api = Route::new("/api/{*rest}").exclude("/api/ping");
        guard
            .exclude("/health")
            .exclude("/internal/{*rest}")
            .exclude_if(skips)
            .route(api)
            .ttl(ms(600_000))
    })
    .await;
    let _first = app.hold(&post("/orders", "ann")).await;
    let before = redis.calls("evalsha").await;
    for path in ["/health", "/internal/a/b", "/api/ping"] {
        assert_eq!(post(path, "ann").to(app.a).await.gist(), "200");
    }
    for passed in [
        post("/orders", "ann").method("GET"),
        post("/orders", "ann").header("x-skip", ""),
        anonymous("/orders"),
    ] {
        assert_eq!(passed.to(app.a).await.gist(), "200");
    }
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "409 in_flight");
    assert_eq!(redis.calls("evalsha").await, before);
    let lease = app.probe.log().leases.pop().unwrap();
    assert!(!lease.is_held() && !lease.is_lost());
}

#[tokio::test]
async fn the_most_specific_route_wins_and_inherits_the_rest() {
    let probe = Arc::<Probe>::default();
    let guard = probe
        .builder(MemoryStore::new())
        .anonymous(Anonymous::Refuse)
        .route(Route::new("/api/{*rest}").methods(["get"]))
        .route(Route::new("/api/{id}").anonymous(Anonymous::Pass))
        .route(Route::new("/api/pay"));
    let app = probe.router().layer(guard.build().unwrap());
    for (method, path, gist) in [
        ("POST", "/other", "400 identity_required"),
        ("POST", "/api/pay", "400 identity_required"),
        ("POST", "/api/7", "200"),
        ("POST", "/api/7/lines", "200"),
        ("GET", "/api/7/lines", "400 identity_required"),
        ("GET", "/other", "200"),
    ] {
        assert_eq!(anonymous(path).method(method).call(&app).await.gist(), gist, "{method} {path}");
    }
}

#[tokio::test]
async fn requests_without_an_identity_share_no_lock_and_are_logged_once() {
    let (logs, _capture) = Logs::capture();
    let (_redis, app) = Pair::start(|guard| guard).await;
    let _first = app.hold(&anonymous("/orders")).await;
    for nobody in [anonymous("/orders"), post("/orders", ""), post("/orders", "\"\"")] {
        assert_eq!(nobody.to(app.a).await.gist(), "200");
    }
    assert_eq!(app.probe.events("anonymous"), 4);
    assert_eq!(logs.text().matches("has no identity").count(), 1);
    assert!(logs.text().contains("cookie:session"));
}

#[tokio::test]
async fn no_identity_shows_in_a_key_a_log_or_debug_output() {
    let (logs, _capture) = Logs::capture();
    let (redis, app) = Pair::start(|guard| guard).await;
    let _first = app.hold(&post("/orders", "s3cret")).await;
    let refusal = post("/orders", "s3cret").to(app.b).await;
    let lease = &app.probe.log().leases[0];
    let shown = format!(
        "{:?} {} {:?} {lease:?} {}",
        redis.keys("*").await,
        logs.text(),
        app.guards,
        refusal.text()
    );
    assert!(shown.contains("submit-guard:v1:") && !shown.contains("s3cret"), "{shown}");
    assert!(logs.text().contains(&refusal.member("reference")));
}
