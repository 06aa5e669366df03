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
use submit_guard::{
    Builder, Fingerprint, IdempotencyKey, MemoryStore, OnDisconnect, OnDuplicate, Route, Source,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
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
async fn large_answers_reach_the_client_and_do_not_run_again() {
    let (_redis, app) = Pair::start(reading).await;
    for base in [post("/orders", "ann"), post("/orders", "ann").key("large")] {
        assert_eq!(base.clone().answering("large").to(app.a).await.body.len(), 5 << 20);
        assert_eq!(base.to(app.b).await.gist(), "409 already_submitted");
    }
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
async fn large_bodies_share_one_budget_and_give_it_back() {
    let (app, probe) = app_in_process(|guard| reading(guard).max_buffered(100_000));
    let stalled = Body::from_stream(chunks(&[130_000]).chain(stream::pending()));
    let uploader = tokio::spawn(app.clone().oneshot(with_body(&post("/a", "ann"), stalled)));
    pause(1).await;
    let upload = |user: usize| post("/a", &user.to_string()).body(vec![0; 130_000]);
    let answer = upload(0).call(&app).await;
    assert_eq!(
        (answer.gist().as_str(), answer.header("retry-after")),
        ("503 overloaded", Some("1"))
    );

    uploader.abort();
    pause(1).await;
    for user in 0..100 {
        assert_eq!(upload(user).call(&app).await.gist(), "200");
    }
    assert_eq!((upload(99).call(&app).await.gist().as_str(), probe.runs()), ("200 replayed", 100));
}

/// `first` bytes at once, and then `step` bytes every `millis`, `steps` times.
fn trickle(first: usize, step: usize, millis: u64, steps: usize) -> Body {
    let later = stream::repeat(step).take(steps).then(move |step| async move {
        pause(millis).await;
        Ok(vec![1; step].into())
    });
    Body::from_stream(chunks(&[first]).chain(later))
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_starve_nobody_and_are_soon_refused() {
    let (app, _) = app_in_process(|guard| reading(guard).max_buffered(8 << 20));
    let stall = |user: usize, size: usize| {
        let request = with_body(&post("/a", &user.to_string()), trickle(size, 1, 20_000, 1000));
        let app = app.clone();
        tokio::spawn(async move { call(&app, request).await })
    };
    // Ever smaller ones, which leave the budget without a byte to spare.
    let sizes = [2_000_000; 5].into_iter().chain((0..21).rev().map(|bits| 65_536 + (1 << bits)));
    let stalled: Vec<_> = sizes.enumerate().map(|(user, size)| stall(user, size)).collect();
    pause(1).await;
    assert_eq!(post("/a", "ann").body(vec![0; 65_537]).call(&app).await.gist(), "503 overloaded");

    for (body, answer) in [(8, "200"), (65_536, "bytes=250000")] {
        let submit = post("/a", "ann").body(vec![0; body]).answering(answer);
        assert_eq!(
            [submit.call(&app).await.gist(), submit.call(&app).await.gist()],
            ["200", "200 replayed"]
        );
    }
    let started = tokio::time::Instant::now();
    let answers = all(stalled).await;
    assert!(count(&answers, "400 body_unreadable") >= 5 && started.elapsed() < ms(31_000));
}

#[tokio::test(start_paused = true)]
async fn an_upload_must_keep_its_pace() {
    let (app, _) = app_in_process(reading);
    for (bytes_a_second, gist) in [(4096, "200"), (3500, "400 body_unreadable")] {
        let answer =
            call(&app, with_body(&post("/a", "ann"), trickle(1, bytes_a_second, 1000, 400))).await;
        assert_eq!(answer.gist(), gist);
        assert!(gist == "200" || answer.member("detail").contains("4096 bytes a second"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_second_click_is_judged_by_when_it_arrived() {
    let policies: [(Settings, _); 2] =
        [(reading, "200 replayed"), (|guard| guard.remember(ms(5000)), "409 already_submitted")];
    for (policy, gist) in policies {
        let (app, probe) = app_in_process(policy);
        let click =
            |millis| with_body(&post("/a", "ann").taking(1000), trickle(1, 5000, millis, 8));
        let (_, second) = tokio::join!(biased; call(&app, click(0)), call(&app, click(1000)));
        assert_eq!((second.gist().as_str(), probe.runs()), (gist, 1));
        assert_eq!(call(&app, click(1000)).await.gist(), "200", "this one came too late");

        // Another submission comes between the first and its slow repeat.
        let other = post("/a", "ann").body("other").taking(7000);
        let (_, back) = tokio::join!(biased; other.call(&app), call(&app, click(1000)));
        assert_eq!(back.gist(), "200");
    }
}

#[tokio::test]
async fn a_waiter_with_an_unread_body_does_not_run_once_its_client_has_left() {
    let (redis, app) = Pair::start(|guard| guard.on_duplicate(OnDuplicate::Queue)).await;
    let first = app.hold(&post("/orders", "ann")).await;
    let waiter = |size| post("/orders", "ann").body(vec![7; size]);
    for size in [20_000, 1_500_000] {
        let mut socket = waiter(size).open(app.b, size).await;
        redis.until_awaited().await;
        socket.shutdown().await.unwrap();
        let heard = socket.read(&mut [0]).await.unwrap_or(0);
        assert_eq!(heard, 0, "it waited until it was refused");
        app.guards[1].shutdown(ms(5000)).await.expect("it has left the queue");
    }
    let patient = waiter(1_500_000).start(app.b);
    pause(50).await;
    app.probe.open();
    assert_eq!(count(&all([first, patient]).await, "200"), 2);
    assert_eq!(app.probe.log().bodies[1..], [vec![7; 1_500_000]]);
}

#[tokio::test]
async fn a_refused_upload_gets_its_refusal_and_no_broken_pipe() {
    let (_redis, app) =
        Pair::start(|guard| guard.route(Route::new("/read").remember(ms(1000)))).await;
    let _first = app.hold(&post("/upload", "ann")).await;
    for (path, status) in [("/upload", "409"), ("/read", "413")] {
        for connection in ["keep-alive", "close"] {
            let upload = post(path, "ann").header("connection", connection).body(vec![0; 12 << 20]);
            let (mut socket, mut start) = (upload.open(app.a, 12 << 20).await, [0; 12]);
            socket.read_exact(&mut start).await.unwrap();
            assert_eq!(start, format!("HTTP/1.1 {status}").as_bytes());
        }
    }
}

#[tokio::test]
async fn a_cut_upload_spends_no_key() {
    let (_redis, app) = Pair::start(|guard| {
        let cancel = Route::new("/cancel").on_disconnect(OnDisconnect::Cancel);
        guard.idempotency_key(IdempotencyKey::Required).fingerprint(Fingerprint::None).route(cancel)
    })
    .await;
    for (tries, path) in (1..).zip(["/finish", "/cancel"]) {
        let upload = post(path, "ann").key(path).body(vec![7; 50_000]);
        let socket = upload.open(app.a, 20_000).await;
        eventually("it is admitted", async || app.probe.events("admitted") == tries * 2 - 1).await;
        drop(socket);
        app.guards[0].shutdown(ms(5000)).await.unwrap();
        assert_eq!((upload.to(app.b).await.gist().as_str(), app.probe.runs()), ("200", tries));
    }
}

#[tokio::test]
async fn an_encoded_body_is_compared_as_bytes_and_never_looked_into() {
    let (app, probe) = app_in_process(|guard| {
        let by = |source| Route::new("/{kind}").idempotency_from(source);
        reading(guard)
            .fingerprint(Fingerprint::Json)
            .route(by(Source::json("/id").or(Source::form("id"))))
    });
    let zipped = |path, media_type, body: &'static [u8]| {
        post(path, "ann")
            .header("content-encoding", "GZIP")
            .header("content-type", media_type)
            .body(body)
    };
    for media_type in
        ["application/json", "multipart/form-data; boundary=b", "application/x-www-form-urlencoded"]
    {
        for (body, gist) in
            [(b"\x1f\x8b1", "200"), (b"\x1f\x8b1", "200 replayed"), (b"\x1f\x8b2", "200")]
        {
            assert_eq!(zipped("/a/b", media_type, body).call(&app).await.gist(), gist);
        }
        let answer = zipped("/hook", media_type, b"\x1f\x8b1").call(&app).await;
        assert_eq!(answer.gist(), "400 body_unreadable");
        assert!(answer.member("detail").contains("Content-Encoding"));
    }
    assert_eq!(probe.runs(), 6);
}
