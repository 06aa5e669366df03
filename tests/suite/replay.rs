//! `remember`, and `on_duplicate = "replay"`.

use std::sync::Arc;

use submit_guard::{Builder, Fingerprint, LockBy, MemoryStore, OnDuplicate, RedisStore, Route};

use crate::{leases::hanging_instance, support::*};

fn replay(guard: Builder) -> Builder {
    guard.on_duplicate(OnDuplicate::Replay)
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_duplicates_get_one_answer_even_a_500() {
    let (_redis, app) = Pair::start(replay).await;
    for (run, status) in [(1, 200), (2, 500)] {
        let submit = post("/orders", "ann").body(status.to_string()).answering(status).held();
        app.probe.close();
        let submits: Vec<_> = (0..50).map(|i| submit.start(app.nth(i))).collect();
        pause(400).await;
        app.probe.open();
        let answers = all(submits).await;
        assert_eq!(count(&answers, &format!("{status} replayed")), 49);
        assert!(answers.iter().all(|answer| answer.text() == format!("run {run} for session=ann")));
        assert_eq!(app.probe.runs(), run);
    }
    let again = post("/orders", "ann").body("500");
    assert_eq!(again.to(app.b).await.gist(), "200", "a failure is not remembered");
}

#[tokio::test]
async fn a_retry_after_a_failure_runs_although_a_twin_has_yet_to_hear_of_it() {
    let redis = Redis::start().await;
    let mut proxy = Stepper::to(redis.port).await;
    proxy.forbid_subscribing();
    let app =
        Pair::on([redis.store().await, RedisStore::connect(proxy.url()).await.unwrap()], replay)
            .await;
    let (submit, service) =
        (post("/orders", "ann"), app.probe.router().layer(app.guards[1].clone()));
    let (first, twin) = (app.hold(&submit.clone().answering(500)).await, submit.start(app.b));
    redis.until_awaited().await;
    proxy.step(true);
    let poll = proxy.next().await;
    proxy.step(false);
    app.probe.open();
    assert_eq!(first.await.unwrap().gist(), "500");
    let (retry, ()) = tokio::join!(biased; submit.call(&service), poll.pass());
    assert_eq!([twin.await.unwrap().gist(), retry.gist()], ["500 replayed", "200"]);
}

#[tokio::test]
async fn a_replay_is_exact_but_for_hop_by_hop_headers_and_the_date() {
    let (_redis, app) = Pair::start(replay).await;
    let submit = post("/orders", "ann").answering("binary");
    let (first, again) = (submit.to(app.a).await, submit.to(app.b).await);
    assert_eq!((again.gist().as_str(), &again.body), ("201 replayed", &first.body));
    let lines = |answer: &Answer, left_out: &[&str]| -> Vec<String> {
        let kept = answer.headers.iter().filter(|(name, _)| !left_out.contains(&name.as_str()));
        kept.map(|(name, value)| format!("{name}: {value:?}")).collect()
    };
    let expected = lines(&first, &["date", "connection", "x-hop", "keep-alive"]);
    assert_eq!(lines(&again, &["date", "idempotent-replayed"]), expected);
    assert_eq!(again.headers.get_all("x-tag").iter().collect::<Vec<_>>(), ["one", "two", "one"]);
    assert_eq!(again.headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["a=1", "b=2"]);
    assert_ne!(again.header("date"), first.header("date"));
}

#[tokio::test]
async fn a_twin_gets_its_attempts_answer_whatever_ran_since() {
    let (_redis, app) = Pair::start(replay).await;
    let (one, two) =
        (post("/orders", "ann").body("1").answering(500), post("/orders", "ann").body("2"));
    let mut submits = vec![app.hold(&one).await];
    for (submit, instance) in [(&two, app.b), (&two, app.a), (&one, app.b), (&one, app.a)] {
        submits.push(submit.start(instance));
        pause(40).await;
    }
    assert_eq!(app.probe.runs(), 1, "another submission waits its turn");
    app.probe.open();
    let gists: Vec<_> = all(submits)
        .await
        .iter()
        .map(|answer| format!("{} {}", answer.gist(), &answer.text()[..5]))
        .collect();
    assert_eq!(
        gists,
        [
            "500 run 1",
            "200 run 2",
            "200 replayed run 2",
            "500 replayed run 1",
            "500 replayed run 1"
        ]
    );
}

#[tokio::test]
async fn only_a_paths_latest_success_is_remembered() {
    let (_redis, app) = Pair::start(replay).await;
    let (like, unlike) = (post("/like", "ann"), post("/like", "ann").method("DELETE"));
    let failing = post("/like", "ann").body("x").answering(422);
    let steps = [
        (&like, "200"),
        (&unlike, "200"),
        (&like, "200"),
        (&like, "200 replayed"),
        (&failing, "422"),
        (&post("/elsewhere", "ann"), "200"),
        (&post("/like", "bob"), "200"),
        (&like, "200 replayed"),
    ];
    for (i, (submit, gist)) in steps.into_iter().enumerate() {
        assert_eq!(submit.to(app.nth(i)).await.gist(), gist, "step {i}");
    }
}

#[tokio::test]
async fn going_back_to_an_earlier_submission_runs_after_the_one_in_flight() {
    let (_redis, app) = Pair::start(replay).await;
    let quantity = |n: &'static str| post("/cart", "ann").body(n);
    quantity("1").to(app.a).await;
    let _two = app.hold(&quantity("2")).await;
    let one_again = quantity("1").start(app.b);
    pause(50).await;
    app.probe.open();
    assert_eq!(one_again.await.unwrap().gist(), "200");
    assert_eq!(app.probe.log().bodies, ["1", "2", "1"]);
}

#[tokio::test]
async fn a_repeat_that_waited_behind_a_failure_gets_the_remembered_answer() {
    let (_redis, app) = Pair::start(replay).await;
    post("/cart", "ann").to(app.a).await;
    let _failing = app.hold(&post("/cart", "ann").body("x").answering(500)).await;
    let repeats = [app.a, app.b].map(|instance| post("/cart", "ann").start(instance));
    pause(50).await;
    app.probe.open();
    assert_eq!((count(&all(repeats).await, "200 replayed"), app.probe.runs()), (2, 2));
}

#[tokio::test]
async fn twins_run_after_a_retryable_answer_but_not_after_a_panic() {
    let (_redis, app) = Pair::start(replay).await;
    for (ending, gists) in
        [("retryable", ["200", "200 replayed"]), ("panic", ["409 outcome_unknown"; 2])]
    {
        let submit = post("/orders", "ann").body(ending);
        let first =
            tokio::spawn(send(app.a, submit.clone().answering(ending).taking(200).request()));
        pause(80).await;
        let mut twins: Vec<_> =
            all([app.a, app.b].map(|at| submit.start(at))).await.iter().map(Answer::gist).collect();
        twins.sort();
        assert_eq!(twins, gists);
        assert_eq!(first.await.unwrap().is_err(), ending == "panic");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_twin_of_a_crashed_attempt_does_not_run() {
    let (redis, app) = Pair::start(replay).await;
    hanging_instance(&redis, "replay").kill();
    assert_eq!(post("/orders", "ann").to(app.a).await.gist(), "409 outcome_unknown");
    assert_eq!(app.probe.runs(), 0);
}

#[tokio::test]
async fn the_fingerprint_tells_submissions_apart() {
    let (_redis, app) = Pair::start(|guard| {
        let json = Route::new("/json").fingerprint(Fingerprint::Json);
        replay(guard).route(json).route(Route::new("/none").fingerprint(Fingerprint::None))
    })
    .await;
    let to = |uri| post(uri, "ann");
    let at_host = |host| to("/a").without("host").header("host", host);
    let typed = |media_type| to("/a").header("content-type", media_type).body("x");
    let cases = [
        (to("/a").upload("first", "cat"), to("/a").upload("second--", "cat"), true),
        (to("/a").upload("first", "cat"), to("/a").upload("first", "dog"), false),
        (to("/a?n=1"), to("/a?n=2"), false),
        (at_host("one.test"), at_host("two.test"), false),
        (at_host("[::1]"), at_host("[::2]"), false),
        (at_host("One.test:3000"), at_host("one.test:3001"), true),
        (typed("text/plain"), typed("Text/Plain ; charset=utf-8"), true),
        (typed("text/plain"), typed("text/csv"), false),
        (to("/a").json(r#"{"a":1,"b":2}"#), to("/a").json(r#"{"b":2,"a":1}"#), false),
        (
            to("/json").json(r#"{"a":1,"b":"é"}"#),
            to("/json").json("\u{feff}{ \"b\": \"\\u00e9\",\r\n \"a\": 1 }"),
            true,
        ),
        (to("/json").json(r#"{"a":1}"#), to("/json").json(r#"{"a":1.0}"#), false),
        (to("/json").json("[1,2]"), to("/json").json("[2,1]"), false),
        (to("/json").form("a=1"), to("/json").form("a=2"), false),
        (to("/none?n=1").json("1"), to("/none?n=2").form("2"), true),
    ];
    for (first, second, is_same) in cases {
        first.to(app.a).await;
        assert_eq!(
            second.to(app.b).await.gist(),
            if is_same { "200 replayed" } else { "200" },
            "{second:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_is_remembered_for_exactly_as_long_as_set() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let guard = probe
        .builder(store.clone())
        .route(Route::new("/reject").remember(ms(5000)))
        .route(Route::new("/shared").remember(ms(5000)).lock_by([LockBy::Path]))
        .route(Route::new("/queue").remember(ms(5000)).on_duplicate(OnDuplicate::Queue))
        .route(Route::new("/replay").on_duplicate(OnDuplicate::Replay))
        .route(Route::new("/brief").on_duplicate(OnDuplicate::Replay).remember(ms(0)));
    let app = probe.router().layer(guard.build().unwrap());
    let refused = "409 already_submitted";
    for (path, gist) in [
        ("/reject", refused),
        ("/shared", refused),
        ("/queue", refused),
        ("/replay", "303 replayed"),
        ("/brief", "303"),
        ("/plain", "303"),
    ] {
        let submit = post(path, "ann").answering(303);
        submit.call(&app).await;
        pause(4999).await;
        let again = submit.call(&app).await;
        assert_eq!((again.gist().as_str(), again.header("retry-after")), (gist, None));
        assert_eq!(post(path, "bob").call(&app).await.gist(), "200");
        pause(1).await;
        assert_eq!(submit.call(&app).await.gist(), "303");
    }
    for _ in 0..2 {
        assert_eq!(
            anonymous("/shared").call(&app).await.gist(),
            "200",
            "strangers share no memory"
        );
    }
    pause(7000).await;
    assert!(store.is_empty(), "expired records are purged");
}

#[tokio::test]
async fn a_queued_duplicate_is_treated_as_a_new_arrival() {
    let (_redis, app) =
        Pair::start(|guard| guard.on_duplicate(OnDuplicate::Queue).remember(ms(5000))).await;
    let first = app.hold(&post("/orders", "ann")).await;
    let same: Vec<_> = (0..6).map(|i| post("/orders", "ann").start(app.nth(i))).collect();
    pause(50).await;
    app.probe.open();
    assert_eq!(
        (first.await.unwrap().status, count(&all(same).await, "409 already_submitted")),
        (200, 6)
    );
}

#[tokio::test(start_paused = true)]
async fn a_kept_answer_is_not_replayed_by_an_instance_that_rejects() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let replaying = replay(probe.builder(store.clone())).max_wait(ms(0));
    let [old, new] = [replaying, probe.builder(store).remember(ms(5000))]
        .map(|guard| probe.router().layer(guard.build().unwrap()));
    assert_eq!(post("/orders", "ann").call(&old).await.gist(), "200");
    assert_eq!(post("/orders", "ann").call(&new).await.gist(), "409 already_submitted");
}
