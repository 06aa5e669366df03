//! Layers that write after the handler: inside the guard, or outside it within a boundary.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    handler::Handler,
    http::{HeaderValue, StatusCode},
    middleware::{Next, from_fn},
    routing::{self, get},
};
use submit_guard::{
    BoundaryLayer, IdempotencyKey, Identity, MemoryStore, OnDisconnect, OnDuplicate,
    SubmitGuardLayer,
};
use tokio::{sync::Semaphore, task::JoinHandle};
use tower_http::timeout::TimeoutLayer;
use tower_sessions::{Session, SessionManagerLayer};

use crate::support::*;

/// Orders whatever is in the cart, and logs the shopper in under a new session id.
async fn checkout(session: Session, gate: Arc<Semaphore>) -> String {
    gate.acquire().await.unwrap().forget();
    let cart = session.remove::<String>("cart").await.unwrap();
    session.insert("user", "ann").await.unwrap();
    session.cycle_id().await.unwrap();
    format!("ordered {cart:?}")
}

async fn check_double_click(identity: Identity, has_boundary: bool) {
    let (redis, probe, gate) =
        (Redis::start().await, Arc::<Probe>::default(), Arc::new(Semaphore::new(0)));
    let guards = [redis.store().await, redis.store().await].map(|store| {
        probe
            .builder(store)
            .identity(identity.clone())
            .on_duplicate(OnDuplicate::Replay)
            .build()
            .unwrap()
    });
    let sessions = SessionManagerLayer::new(tower_sessions::MemoryStore::default());
    let wire = |guard: SubmitGuardLayer| {
        let fill = async |session: Session| session.insert("cart", "teapot").await.unwrap();
        let show = async |session: Session| {
            format!(
                "{:?} {:?}",
                session.get_value("user").await.unwrap(),
                session.get_value("cart").await.unwrap()
            )
        };
        let gate = Arc::clone(&gate);
        let checkout = move |session| checkout(session, gate);
        let pages = Router::new().route("/fill", get(fill)).route("/show", get(show));
        match has_boundary {
            false => pages
                .route("/checkout", routing::post(checkout))
                .layer(sessions.clone())
                .layer(guard),
            true => pages
                .route("/checkout", routing::post(checkout.layer(guard)))
                .layer(sessions.clone())
                .layer(BoundaryLayer::new()),
        }
    };
    let app = Pair::serving(Arc::clone(&probe), guards, wire).await;
    let with_cookie_of = |answer: &Answer, path| {
        assert_eq!(answer.headers.get_all("set-cookie").iter().count(), 1);
        anonymous(path)
            .header("cookie", answer.header("set-cookie").unwrap().split(';').next().unwrap())
    };
    let click = with_cookie_of(&anonymous("/fill").method("GET").to(app.a).await, "/checkout");

    let first = click.start(app.a);
    probe.until_event("admitted").await;
    first.abort();
    probe.until_event("detached").await;
    let second = click.start(app.b);
    redis.until_awaited().await;
    gate.add_permits(2);
    let second = second.await.unwrap();
    assert_eq!(
        (second.gist().as_str(), second.text()),
        ("200 replayed", r#"ordered Some("teapot")"#)
    );
    let shown = with_cookie_of(&second, "/show").method("GET").to(app.a).await;
    assert_eq!(shown.text(), r#"Some(String("ann")) None"#);
}

#[tokio::test]
async fn sessions_inside_the_guard_are_saved_after_a_hang_up() {
    check_double_click(Identity::cookie("id"), false).await;
}

#[tokio::test]
async fn sessions_within_a_boundary_are_saved_after_a_hang_up() {
    let from_session = Identity::custom("session", |request| {
        Some(request.extensions.get::<Session>()?.id()?.to_string())
    });
    check_double_click(from_session, true).await;
}

/// A guard inside a layer that takes 100 ms to commit, inside a boundary.
fn transactional(settings: Settings, between: fn(Router) -> Router) -> (Router, Arc<Probe>) {
    let probe = Arc::<Probe>::default();
    let commit = async |request: Request, next: Next| {
        let fails = request.headers().contains_key("x-commit-fails");
        let mut response = next.run(request).await;
        pause(100).await;
        response.headers_mut().append("x-committed", HeaderValue::from_static("yes"));
        if fails {
            *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        }
        response
    };
    let app = probe.router().layer(settings(probe.builder(MemoryStore::new())).build().unwrap());
    (between(app).layer(from_fn(commit)).layer(BoundaryLayer::new()), probe)
}

async fn start(app: &Router, submit: Submit) -> JoinHandle<Answer> {
    let app = app.clone();
    let call = tokio::spawn(async move { submit.call(&app).await });
    pause(1).await;
    call
}

const KEYED: Settings = |guard| guard.idempotency_key(IdempotencyKey::Required);

#[tokio::test(start_paused = true)]
async fn the_lock_and_the_record_cover_the_layers_between() {
    let (app, probe) = transactional(KEYED, |app| app);
    let pay = post("/pay", "ann").key("k");
    start(&app, pay.clone()).await.abort();
    assert_eq!((probe.log().finished, pay.call(&app).await.gist().as_str()), (1, "409 in_flight"));
    let replay = pay.call(&app).await;
    assert_eq!(
        (replay.gist().as_str(), replay.headers.get_all("x-committed").iter().count()),
        ("200 replayed", 1)
    );

    let failing = post("/pay", "ann").key("failing");
    failing.clone().header("x-commit-fails", "").call(&app).await;
    assert_eq!(failing.call(&app).await.gist(), "500 replayed");
}

#[tokio::test(start_paused = true)]
async fn within_a_boundary_a_guard_keeps_its_own_rules_for_a_client_that_has_gone() {
    let (app, probe) = transactional(|guard| guard.on_duplicate(OnDuplicate::Queue), |app| app);
    let holder = start(&app, post("/a", "ann").held()).await;
    start(&app, post("/a", "ann")).await.abort();
    probe.open();
    holder.await.unwrap();
    pause(1000).await;
    assert_eq!(probe.runs(), 1, "a waiter that left does not run");

    let stoppers: [Settings; 2] = [
        |guard| KEYED(guard).on_disconnect(OnDisconnect::Cancel),
        |guard| KEYED(guard).finish_timeout(ms(50)),
    ];
    for settings in stoppers {
        let ((app, probe), pay) =
            (transactional(settings, |app| app), post("/pay", "ann").key("k"));
        start(&app, pay.clone().held()).await.abort();
        pause(60).await;
        assert_eq!(
            (probe.log().active, pay.call(&app).await.gist().as_str()),
            (0, "409 outcome_unknown")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_between_does_not_free_the_lock_of_a_handler_that_goes_on() {
    let timeout = |app: Router| {
        app.layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, ms(200)))
    };
    let ((app, _), pay) = (transactional(KEYED, timeout), post("/pay", "ann").key("k"));
    assert_eq!(pay.clone().taking(1000).call(&app).await.gist(), "408");
    assert_eq!(pay.call(&app).await.gist(), "409 in_flight");
    pause(1000).await;
    assert_eq!(pay.call(&app).await.gist(), "200 replayed");
}
