//! The guard's own cost, and how it grows with its input.

use std::{
    convert::Infallible,
    hint::black_box,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes},
    extract::Request,
    http::Method,
    response::Response,
};
use submit_guard::{Builder, Fingerprint, IdempotencyKey, MemoryStore, OnDuplicate, Route};
use tower::{Layer, Service, service_fn};

use crate::{
    designs::{builder, guarded, keyed},
    load::{in_process, keyed_request, new_users, request},
    report::{compare, round_length},
    support::Redis,
};

/// Nanoseconds for one call after another.
async fn time(
    mut service: impl Service<Request, Response = Response, Error = Infallible>,
    length: Duration,
    request: impl Fn(u64) -> Request,
) -> f64 {
    let (started, mut calls) = (Instant::now(), 0);
    while calls % 16 != 0 || started.elapsed() < length {
        assert!(
            black_box(service.call(black_box(request(calls)))).await.unwrap().status().is_success()
        );
        calls += 1;
    }
    started.elapsed().as_nanos() as f64 / calls as f64
}

/// Nanoseconds that the layer adds to a bare service.
async fn added(guard: Builder, length: Duration, request: impl Fn(u64) -> Request) -> f64 {
    let bare = service_fn(async |request: Request| {
        drop(black_box(request));
        Ok(Response::new(Body::empty()))
    });
    time(guard.build().unwrap().layer(bare), length / 4, &request).await
        - time(bare, length / 4, &request).await
}

fn in_memory() -> Builder {
    builder(MemoryStore::new()).exclude("/health").exclude("/internal/{*rest}")
}

pub async fn added_time() {
    let cases = [
        ("a GET", (Method::GET, "/orders", 1, 0)),
        ("an excluded path", (Method::POST, "/internal/jobs/7", 1, 0)),
        ("memory store, 1,000 route rules", (Method::POST, "/area0/items/7", 1000, 0)),
        ("memory store, 4 KiB of cookies", (Method::POST, "/area0/items/7", 1, 100)),
        ("memory store", (Method::POST, "/area0/items/7", 1, 0)),
    ];
    compare(
        "Time added to a bare service",
        "ns",
        &cases,
        async |(method, path, routes, cookies), length| {
            let guard = (0..*routes).fold(in_memory(), |guard, area| {
                guard.route(Route::new(format!("/area{area}/items/{{id}}")))
            });
            let others: String =
                (0..*cookies).map(|index| format!("tracker{index:03}={:028}; ", 0)).collect();
            let others = (*cookies > 0).then(|| axum::http::HeaderValue::try_from(others).unwrap());
            added(guard, length, |user| {
                let mut request = request(path, user, Bytes::new());
                *request.method_mut() = method.clone();
                others.clone().map(|others| request.headers_mut().append("cookie", others));
                request
            })
            .await
        },
    )
    .await;
}

fn body_of(kind: &str, size: usize) -> Bytes {
    let line = |index| {
        format!(r#"{{"sku":"A-{index:07}","quantity":3,"gift":false,"note":"by the door"}},"#)
    };
    let lines = || (0..(size - 300) / line(0).len()).map(line).collect::<String>();
    let members = || {
        (0..(size - 800) / 16)
            .map(|_| format!(r#""{:011}":1,"#, fastrand::u32(..)))
            .collect::<String>()
    };
    match kind {
        "json, wide and deep" => {
            format!(r#"{}{{{}"":0}}{}"#, r#"{"a":"#.repeat(120), members(), "}".repeat(120))
        }
        "multipart" => format!(
            "--b\r\nContent-Disposition: form-data; name=\"f\"\r\n\r\n{}\r\n--b--\r\n",
            lines()
        ),
        _ => format!("[{}0]", lines()),
    }
    .into()
}

pub async fn sizes() {
    let kinds = [
        ("none", Fingerprint::None),
        ("bytes", Fingerprint::Bytes),
        ("multipart", Fingerprint::Bytes),
        ("json", Fingerprint::Json),
        ("json, wide and deep", Fingerprint::Json),
    ];
    for (kind, fingerprint) in kinds {
        let sizes = [("2 KiB", 2 << 10), ("64 KiB", 64 << 10), ("2 MiB", 2 << 20)];
        compare(&format!("Fingerprint: {kind}"), "µs added", &sizes, async |size, length| {
            let guard =
                in_memory().fingerprint(fingerprint).idempotency_key(IdempotencyKey::Required);
            let body = body_of(kind, *size);
            let media_type = if kind == "multipart" {
                "multipart/form-data; boundary=b"
            } else {
                "application/json"
            };
            let request = |user| {
                let mut request = keyed_request(user, &body);
                request
                    .headers_mut()
                    .insert("content-type", axum::http::HeaderValue::from_static(media_type));
                request
            };
            added(guard, length / 2, request).await / 1000.0
        })
        .await;
    }
}

pub async fn crowds(redis: &Redis) {
    let app = guarded(builder(redis.store().await));
    let callers = [("1", 1), ("16", 16), ("256", 256), ("10,000", 10_000)];
    compare("Callers", "requests/s", &callers, async |callers, length| {
        new_users(&app, *callers, length).await.per_second
    })
    .await;

    let app = guarded(builder(redis.store().await).on_duplicate(OnDuplicate::Queue));
    compare(
        "Waiters for one lock",
        "requests/s",
        &[("10", 10), ("1,000", 1000)],
        async |waiters, length| {
            in_process(&app, *waiters, length, false, |_| request("/orders", 0, Bytes::new()))
                .await
                .per_second
        },
    )
    .await;

    let policy = async |on_duplicate, remember| {
        guarded(
            builder(redis.store().await)
                .on_duplicate(on_duplicate)
                .remember(Duration::from_secs(remember)),
        )
    };
    let policies = [
        ("replay", policy(OnDuplicate::Replay, 5).await),
        ("reject with remember", policy(OnDuplicate::Reject, 5).await),
        ("queue", policy(OnDuplicate::Queue, 0).await),
        ("reject", policy(OnDuplicate::Reject, 0).await),
    ];
    compare(
        "Policy, a new user each request, 256 callers",
        "requests/s",
        &policies,
        async |app, length| {
            redis.run("FLUSHALL").await;
            new_users(app, 256, length).await.per_second
        },
    )
    .await;
}

pub async fn redis_cost(redis: &Redis) {
    let read = async |field| redis.info::<f64>(field).await.unwrap();
    let cpu = async || read("used_cpu_sys").await + read("used_cpu_user").await;
    let apps = [
        ("a lock", guarded(builder(redis.store().await))),
        ("a new key, 100 B", keyed(redis.store().await)),
    ];
    let body = Bytes::from_static(&[b'x'; 100]);
    let run = async |app, length| {
        let body = body.clone();
        in_process(&app, 256, length, false, move |user| keyed_request(user, &body)).await.total
            as f64
    };
    compare("Redis CPU for each request, 256 callers", "µs", &apps, async |app, length| {
        redis.run("FLUSHALL").await;
        let before = cpu().await;
        let requests = run(app.clone(), length).await;
        (cpu().await - before) * 1e6 / requests
    })
    .await;

    redis.run("FLUSHALL").await;
    let before = read("used_memory").await;
    let records = run(apps[1].1.clone(), round_length()).await;
    println!(
        "\nRedis memory for a key with a 100 B answer: {:.0} B",
        (read("used_memory").await - before) / records
    );
    redis.run("FLUSHALL").await;
    let before = read("used_memory").await;
    let mut app = apps[0].1.clone();
    let hold = |user| {
        let mut request = request("/held", user, Bytes::new());
        request.headers_mut().insert("x-hold", 1.into());
        tokio::spawn(app.call(request))
    };
    let _held: Vec<_> = (0..20_000).map(hold).collect();
    crate::support::eventually("all are held", async || redis.get::<u32>("DBSIZE").await == 20_000)
        .await;
    println!(
        "Redis memory for a held lock: {:.0} B",
        (read("used_memory").await - before) / 20_000.0
    );
}
