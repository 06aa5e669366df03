//! Idempotency keys.

use std::sync::Arc;

use axum::{
    body::Body,
    http::{Request, Response},
};
use submit_guard::{
    Builder, Forgotten, IdempotencyKey, Identity, MemoryStore, OnDisconnect, OnDuplicate,
    Reference, Route, Source, SubmissionState,
};
use tower::{Layer, Service, ServiceExt};

use crate::{leases::hanging_instance, support::*};

fn keyed(guard: Builder) -> Builder {
    guard.idempotency_key(IdempotencyKey::Required)
}

fn pay(user: &str, key: &str) -> Submit {
    post("/pay", user).key(key).json(r#"{"amount":5}"#)
}

#[tokio::test]
async fn a_key_belongs_to_one_user_and_one_payload() {
    let (redis, app) = Pair::start(keyed).await;
    let first = app.hold(&pay("ann", "k")).await;
    let other_amount = pay("ann", "k").body(r#"{"amount":6}"#);
    for instance in [app.a, app.b] {
        assert_eq!(pay("ann", "k").to(instance).await.gist(), "409 in_flight");
        assert_eq!(other_amount.to(instance).await.gist(), "422 payload_mismatch");
    }
    assert_eq!(pay("bob", "k").to(app.b).await.text(), "run 2 for session=bob");
    assert_eq!(pay("ann", "other").to(app.b).await.gist(), "200");
    app.probe.open();
    first.await.unwrap();

    assert_eq!(pay("ann", "k").to(app.b).await.text(), "run 1 for session=ann");
    assert_eq!(pay("bob", "k").to(app.a).await.text(), "run 2 for session=bob");
    assert_eq!(other_amount.to(app.b).await.gist(), "422 payload_mismatch");
    assert_eq!(post("/refund", "ann").key("k").json(r#"{"amount":5}"#).to(app.b).await.status, 422);
    for record in redis.keys("*").await {
        assert!(
            (86_390..=86_400).contains(&redis.get::<u32>(&format!("TTL {record}")).await),
            "{record}"
        );
    }
}

#[tokio::test]
async fn a_new_key_costs_two_round_trips_and_a_replay_one() {
    let (redis, app) = Pair::start(keyed).await;
    for trips in [2, 1] {
        let before = redis.calls("evalsha").await;
        pay("ann", "k").to(app.a).await;
        assert_eq!(redis.calls("evalsha").await - before, trips);
    }
}

#[tokio::test]
async fn keys_are_quoted_or_bare_and_a_bad_one_is_explained() {
    let (_redis, app) = Pair::start(keyed).await;
    let longest = "x".repeat(255);
    for (bare, quoted) in
        [("a b", "\"a b\""), (r#"x"\"#, r#""x\"\\";v=1"#), (&longest, &format!("\"{longest}\""))]
    {
        assert_eq!(pay("ann", bare).to(app.a).await.gist(), "200");
        assert_eq!(pay("ann", quoted).to(app.b).await.gist(), "200 replayed");
    }
    for (submit, cause) in [
        (pay("ann", ""), "empty"),
        (pay("ann", "\"\""), "empty"),
        (pay("ann", &"x".repeat(256)), "255"),
        (pay("ann", "\"open"), "closing quote"),
        (pay("ann", "\"a\"b"), "after its closing quote"),
        (pay("ann", r#""a\n""#), "escaped"),
        (pay("ann", "ключ"), "ASCII"),
        (pay("ann", "a").key("b"), "several"),
    ] {
        let answer = submit.to(app.a).await;
        assert_eq!(answer.gist(), "400 idempotency_key_invalid");
        assert!(answer.member("detail").contains(cause), "{answer:?}");
    }
    assert_eq!(post("/pay", "ann").to(app.a).await.gist(), "400 idempotency_key_required");
    assert_eq!(anonymous("/pay").key("k").to(app.a).await.gist(), "400 identity_required");
}

#[tokio::test]
async fn a_key_is_spent_unless_nothing_was_processed() {
    for retry_failed in [false, true] {
        let (_redis, app) = Pair::start(|guard| keyed(guard).retry_failed(retry_failed)).await;
        let spent = |gist: &str| if retry_failed { "200".into() } else { gist.to_owned() };
        let free = ["307", "308", "401", "403", "404", "405", "413", "425", "429", "retryable"]
            .map(|ending| (ending, "200".into()));
        let errors = ["400", "408", "422", "500", "503"]
            .map(|ending| (ending, spent(&format!("{ending} replayed"))));
        let others = [("panic", spent("409 outcome_unknown")), ("303", "303 replayed".into())];
        for (ending, gist) in free.into_iter().chain(errors).chain(others) {
            let first = send(app.a, pay("ann", ending).answering(ending).request()).await;
            assert_eq!(first.is_err(), ending == "panic");
            assert_eq!(pay("ann", ending).to(app.b).await.gist(), gist, "after {ending}");
        }
    }
}

#[tokio::test]
async fn a_corrected_request_runs_under_a_key_that_met_a_4xx() {
    let (_redis, app) = Pair::start(keyed).await;
    let corrected = |key| pay("ann", key).body(r#"{"amount":6}"#);
    for (status, gist) in [
        ("400", "200"),
        ("402", "200"),
        ("422", "200"),
        ("408", "422 payload_mismatch"),
        ("500", "422 payload_mismatch"),
    ] {
        pay("ann", status).answering(status).to(app.a).await;
        assert_eq!(pay("ann", status).to(app.b).await.gist(), format!("{status} replayed"));
        assert_eq!(corrected(status).to(app.b).await.gist(), gist);
    }
    assert_eq!(corrected("400").to(app.a).await.gist(), "200 replayed");
    assert_eq!(pay("ann", "400").to(app.a).await.gist(), "422 payload_mismatch");

    pay("ann", "race").answering(400).to(app.a).await;
    let runs = app.probe.runs();
    let racing = (0..20)
        .map(|n| pay("ann", "race").body((n % 4).to_string()).taking(20).start(app.nth(n / 4)));
    assert_eq!((count(&all(racing).await, "200"), app.probe.runs()), (1, runs + 1));
}

#[tokio::test]
async fn a_client_that_hung_up_gets_the_answer_on_its_retry() {
    let cancel = || Route::new("/cancel").on_disconnect(OnDisconnect::Cancel);
    let (_redis, app) = Pair::start(|guard| keyed(guard).route(cancel())).await;
    for (path, event, gist) in
        [("/pay", "detached", "200 replayed"), ("/cancel", "cancelled", "409 outcome_unknown")]
    {
        let submit = post(path, "ann").key(path);
        app.hold(&submit).await.abort();
        app.probe.until_event(event).await;
        app.probe.open();
        app.guards[0].shutdown(ms(5000)).await.unwrap();
        assert_eq!(submit.to(app.b).await.gist(), gist);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_crash_the_outcome_is_unknown_until_an_operator_forgets_it() {
    let (redis, app) = Pair::start(keyed).await;
    let (submit, guard) = (post("/orders", "ann").key("k"), &app.guards[1]);
    let reference = Reference::for_key(&Identity::cookie("session"), "ann", "k");
    let mut crashing = hanging_instance(&redis, "keyed");
    assert!(matches!(guard.inspect(reference).await.unwrap(), SubmissionState::InFlight { .. }));
    assert_eq!(guard.forget(reference).await.unwrap(), Forgotten::InFlight);
    crashing.kill();
    pause(1010).await;

    let refusal = submit.to(app.a).await;
    assert_eq!(
        (refusal.gist().as_str(), refusal.header("retry-after")),
        ("409 outcome_unknown", None)
    );
    assert_eq!(refusal.member("reference").parse(), Ok(reference));
    assert!(matches!(
        guard.inspect(reference).await.unwrap(),
        SubmissionState::OutcomeUnknown { .. }
    ));
    assert_eq!(guard.forget(reference).await.unwrap(), Forgotten::Removed);
    assert_eq!(submit.to(app.a).await.gist(), "200");
}

#[tokio::test]
async fn an_attempt_that_outlives_its_lease_still_records_its_answer() {
    let (redis, app) = Pair::start(keyed).await;
    let first = app.hold(&pay("ann", "k")).await;
    redis.run(&format!("DEL {}", redis.keys("*:l:*").await[0])).await;
    assert_eq!(pay("ann", "k").to(app.b).await.gist(), "409 outcome_unknown");
    app.probe.open();
    first.await.unwrap();
    assert_eq!(pay("ann", "k").to(app.b).await.gist(), "200 replayed");
}

#[tokio::test(flavor = "multi_thread")]
async fn with_queue_or_replay_duplicates_wait_for_the_answer() {
    for policy in [OnDuplicate::Queue, OnDuplicate::Replay] {
        let (_redis, app) = Pair::start(|guard| keyed(guard).on_duplicate(policy)).await;
        let mut submits = vec![app.hold(&pay("ann", "k").answering(500)).await];
        submits.extend((0..49).map(|i| pay("ann", "k").start(app.nth(i))));
        for instance in [app.a, app.b] {
            assert_eq!(pay("ann", "k").body("6").to(instance).await.gist(), "422 payload_mismatch");
        }
        app.probe.open();
        assert_eq!((count(&all(submits).await, "500 replayed"), app.probe.runs()), (49, 1));
    }
}

#[tokio::test]
async fn cookies_are_never_stored_under_a_key() {
    let (redis, app) = Pair::start(|guard| keyed(guard).on_duplicate(OnDuplicate::Replay)).await;
    let submit = pay("ann", "k").answering("binary");
    assert!(submit.to(app.a).await.headers.contains_key("set-cookie"));
    let again = submit.to(app.b).await;
    assert_eq!((again.gist().as_str(), again.header("set-cookie")), ("201 replayed", None));
    let stored: Vec<u8> = redis.get(&format!("GET {}", redis.keys("*").await[0])).await;
    assert!(!String::from_utf8_lossy(&stored).contains("set-cookie"));
}

#[tokio::test]
async fn a_key_can_come_from_any_source() {
    let source = || Source::form("token").or(Source::json("/id")).or(Source::query("key"));
    let (_redis, app) = Pair::start(|guard| {
        guard.idempotency_key(IdempotencyKey::Optional).idempotency_from(source())
    })
    .await;
    for submit in [
        post("/a", "ann").form("token=1"),
        post("/a", "ann").json(r#"{"id":"\"ключ"}"#),
        post("/a?key=3", "ann"),
    ] {
        assert_eq!(
            [submit.to(app.a).await.gist(), submit.to(app.b).await.gist()],
            ["200", "200 replayed"]
        );
    }
    let keyless = post("/a", "ann").json(r#"{"id":null}"#);
    assert_eq!([keyless.to(app.a).await.gist(), keyless.to(app.b).await.gist()], ["200", "200"]);
}

#[tokio::test]
async fn a_damaged_or_foreign_record_never_reruns_the_handler() {
    let (redis, app) = Pair::start(|guard| {
        let remember =
            Route::new("/remember").on_duplicate(OnDuplicate::Reject).remember(ms(60_000));
        let retrying = Route::new("/retrying").retry_failed(true);
        guard
            .idempotency_key(IdempotencyKey::Optional)
            .on_duplicate(OnDuplicate::Replay)
            .route(remember)
            .route(retrying)
    })
    .await;
    for submit in [
        pay("ann", "k"),
        post("/retrying", "ann").key("k"),
        post("/form", "ann"),
        post("/remember", "ann"),
    ] {
        redis.run("FLUSHALL").await;
        submit.to(app.a).await;
        let (runs, key) = (app.probe.runs(), redis.keys("*").await.remove(0));
        let intact: Vec<u8> = redis.get(&format!("GET {key}")).await;
        let flipped = (0..intact.len())
            .map(|at| [&intact[..at], &[intact[at] ^ 3], &intact[at + 1..]].concat());
        for damaged in flipped.chain([Vec::new(), intact[..10].to_vec(), b"{}".to_vec()]) {
            redis.set(&key, &damaged).await;
            assert_eq!(
                submit.to(app.b).await.gist(),
                "409 outcome_unknown",
                "{submit:?} {damaged:?}"
            );
        }
        assert_eq!((app.probe.runs(), redis.keys("*:l:*").await.len()), (runs, 0));
    }
    assert!(app.probe.events("unreadable_record") > 100);
}

/// Ready when the guard first asks, and then failing at the chosen step.
#[derive(Clone)]
struct Failing {
    when_polled_again: bool,
    is_ready: bool,
}

impl Service<Request<Body>> for Failing {
    type Response = Response<Body>;
    type Error = &'static str;
    type Future = std::future::Ready<Result<Response<Body>, &'static str>>;

    fn poll_ready(
        &mut self,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Result<(), &'static str>> {
        let fails = std::mem::replace(&mut self.is_ready, true) && self.when_polled_again;
        if fails { Err("not ready") } else { Ok(()) }.into()
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        std::future::ready(Err("broke"))
    }
}

#[tokio::test]
async fn a_service_error_spends_the_key_only_if_the_handler_started() {
    let probe = Arc::<Probe>::default();
    let guard = keyed(probe.builder(MemoryStore::new())).build().unwrap();
    let healthy = probe.router().layer(guard.clone());
    for (when_polled_again, error, gist) in
        [(true, "not ready", "200"), (false, "broke", "409 outcome_unknown")]
    {
        let failing = guard.layer(Failing { when_polled_again, is_ready: false });
        assert_eq!(failing.oneshot(pay("ann", error).request()).await.unwrap_err(), error);
        assert_eq!(pay("ann", error).call(&healthy).await.gist(), gist);
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_kept_for_the_retention_from_when_it_was_given() {
    let probe = Arc::<Probe>::default();
    let app = probe
        .router()
        .layer(keyed(probe.builder(MemoryStore::new())).retention(ms(60_000)).build().unwrap());
    pay("ann", "k").taking(100_000).call(&app).await;
    pause(59_999).await;
    assert_eq!(pay("ann", "k").call(&app).await.gist(), "200 replayed");
    pause(1).await;
    assert_eq!(pay("ann", "k").call(&app).await.gist(), "200");
}
