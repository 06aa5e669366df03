//! Limits on request and response bodies.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{
    Router,
    body::{Body, Bytes},
    http::{HeaderMap, Request},
};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use submit_guard::{Builder, Fingerprint, IdempotencyKey, MemoryStore, OnDuplicate};
use tower::ServiceExt;

use crate::support::*;

fn reading(guard: Builder) -> Builder {
    guard.idempotency_key(IdempotencyKey::Optional).on_duplicate(OnDuplicate::Replay)
}

fn app_in_process(configure: impl Fn(Builder) -> Builder) -> (Router, Arc<Probe>) {
    let probe = Arc::<Probe>::default();
    (probe.router().layer(configure(probe.builder(MemoryStore::new())).build().unwrap()), probe)
}

fn with_body(submit: &Submit, body: Body) -> Request<Body> {
    submit.request().map(|_| body)
}

fn chunks(sizes: &[usize]) -> impl futures_util::Stream<Item = Result<Bytes, Infallible>> + use<> {
    stream::iter(
        (0..).zip(sizes).map(|(byte, size)| Ok(vec![byte; *size].into())).collect::<Vec<_>>(),
    )
}

async fn call(app: &Router, request: Request<Body>) -> Answer {
    Answer::read(app.clone().oneshot(request).await.unwrap()).await
}

#[tokio::test]
async fn large_answers_and_streams_reach_the_client_and_do_not_run_again() {
    let (_redis, app) = Pair::start(reading).await;
    for base in [post("/orders", "ann"), post("/orders", "ann").key("large")] {
        assert_eq!(base.clone().answering("large").to(app.a).await.body.len(), 5 << 20);
        assert_eq!(base.to(app.b).await.gist(), "409 already_submitted");
    }
    for base in [post("/events", "ann"), post("/events", "ann").key("stream")] {
        let mut events =
            send(app.a, base.clone().answering("stream").request()).await.unwrap().into_body();
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: first\n\n");
        assert_eq!(base.to(app.b).await.gist(), "409 already_submitted");
    }
    assert_eq!(app.probe.runs(), 4);
}

#[tokio::test]
async fn an_answer_is_stored_up_to_the_limit_exactly() {
    for (limit, gist) in [(70_000, "201 replayed"), (69_999, "409 already_submitted")] {
        let (app, _) = app_in_process(|guard| reading(guard).max_stored_response(limit));
        let submit = post("/orders", "ann").answering("binary");
        assert_eq!(submit.call(&app).await.body.len(), 70_000);
        assert_eq!(submit.call(&app).await.gist(), gist);
    }
}

#[tokio::test]
async fn an_oversized_body_gets_413_without_being_buffered() {
    let (_redis, pair) = Pair::start(reading).await;
    let never_sent = Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
    let declared = post("/upload", "ann").header("content-length", "2097153");
    let response = send(pair.a, with_body(&declared, never_sent)).await.unwrap();
    assert_eq!(Answer::read(response).await.gist(), "413 body_too_large");

    let (app, probe) = app_in_process(|guard| reading(guard).max_request_body(10_000));
    let pulled = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&pulled);
    let endless = stream::repeat_with(move || {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok::<_, Infallible>(Bytes::from_static(&[0; 1000]))
    });
    let answer = call(&app, with_body(&post("/upload", "ann"), Body::from_stream(endless))).await;
    assert_eq!(
        (answer.gist().as_str(), pulled.load(Ordering::Relaxed)),
        ("413 body_too_large", 11)
    );
    assert!(answer.member("detail").contains("10000") && probe.runs() == 0);
}

#[tokio::test]
async fn the_handler_gets_the_body_whole_however_it_was_cut() {
    let (app, probe) = app_in_process(|guard| reading(guard).max_request_body(10_000));
    let sizes = [0, 1, 4000, 0, 5999];
    let whole: Vec<u8> = chunks(&sizes).map(|chunk| chunk.unwrap().to_vec()).concat().await;
    assert_eq!(
        call(&app, with_body(&post("/a", "ann"), Body::from_stream(chunks(&sizes)))).await.gist(),
        "200"
    );
    assert_eq!(probe.log().bodies, std::slice::from_ref(&whole));
    assert_eq!(post("/a", "ann").body(whole).call(&app).await.gist(), "200 replayed");
}

#[tokio::test]
async fn trailers_reach_the_handler() {
    let guard = reading(Arc::<Probe>::default().builder(MemoryStore::new())).build().unwrap();
    let echo = async |body: Body| format!("{:?}", body.collect().await.unwrap().trailers());
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
    let frames =
        [Frame::data(Bytes::from("a")), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
    let request = with_body(&post("/a", "ann"), Body::new(StreamBody::new(stream::iter(frames))));
    assert_eq!(
        call(&Router::new().fallback(echo).layer(guard), request).await.text(),
        r#"Some({"x-sum": "7"})"#
    );
}

#[tokio::test]
async fn by_default_the_body_is_never_read() {
    let guard = Arc::<Probe>::default().builder(MemoryStore::new()).build().unwrap();
    let untouchable = stream::poll_fn(|_| -> std::task::Poll<Option<Result<Bytes, Infallible>>> {
        panic!("it was read")
    });
    let request = with_body(&post("/a", "ann"), Body::from_stream(untouchable));
    assert_eq!(
        call(&Router::new().fallback(async || ()).layer(guard), request).await.gist(),
        "200"
    );
}

#[tokio::test(start_paused = true)]
async fn a_malformed_body_gets_a_400_that_names_the_cause() {
    let (app, probe) = app_in_process(|guard| reading(guard).fingerprint(Fingerprint::Json));
    let base = post("/orders", "ann");
    let multipart =
        |content_type| base.clone().header("content-type", content_type).body("--b\n\nx\n--b--");
    let cut_short =
        stream::iter([Ok(Bytes::from("ab")), Err(std::io::Error::other("connection reset"))]);
    for (request, cause) in [
        (base.clone().json(r#"{"a": 1,}"#).request(), "line 1 column 9"),
        (base.clone().json("[".repeat(129) + &"]".repeat(129)).request(), "deeper than 128"),
        (base.clone().json("[".repeat(1_000_000)).request(), "not valid JSON"),
        (multipart("multipart/form-data").request(), "no usable boundary"),
        (multipart("multipart/form-data; boundary=c").request(), "closing boundary"),
        (multipart("Multipart/Form-Data; BOUNDARY=\"b\"").request(), "CRLF"),
        (with_body(&base, Body::from_stream(cut_short)), "connection reset"),
        (with_body(&base, Body::from_stream(chunks(&[1]).chain(stream::pending()))), "stalled"),
    ] {
        let answer = call(&app, request).await;
        assert_eq!(answer.gist(), "400 body_unreadable");
        assert!(answer.member("detail").contains(cause), "{answer:?}");
    }
    assert_eq!(probe.runs(), 0);
}

#[tokio::test(start_paused = true)]
async fn bodies_share_one_budget_and_give_it_back() {
    let (app, probe) = app_in_process(|guard| reading(guard).max_buffered(10_000));
    let stalled = Body::from_stream(chunks(&[6000]).chain(stream::pending()));
    let uploader = tokio::spawn(app.clone().oneshot(with_body(&post("/a", "ann"), stalled)));
    pause(1).await;
    let upload = |user: usize| post("/a", &user.to_string()).body(vec![0; 6000]);
    let answer = upload(0).call(&app).await;
    assert_eq!(
        (answer.gist().as_str(), answer.header("retry-after")),
        ("503 overloaded", Some("1"))
    );

    uploader.abort();
    pause(1).await;
    for user in 0..1000 {
        assert_eq!(upload(user).call(&app).await.gist(), "200");
    }
    assert_eq!(
        (upload(999).call(&app).await.gist().as_str(), probe.runs()),
        ("200 replayed", 1000)
    );
}
