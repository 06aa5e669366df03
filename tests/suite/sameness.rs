//! The one rule for whether two requests are the same submission, with a key and without.

use std::sync::Arc;

use axum::Router;
use submit_guard::{Config, Forgotten, Identity, Reference, SubmitGuardLayer};

use crate::support::*;

async fn guarded(settings: &str) -> (Router, SubmitGuardLayer) {
    let identity = if settings.contains("identity =") { "" } else { "identity = 'cookie:session'" };
    let text = format!("store.url = 'memory'\n[guard]\n{identity}\n{settings}");
    let guard = SubmitGuardLayer::from_config(text.parse::<Config>().unwrap()).await.unwrap();
    (Arc::<Probe>::default().router().layer(guard.clone()), guard)
}

/// Checks every way of comparing `first` and `second`, in both orders.
async fn check(settings: &str, first: &Submit, second: &Submit, is_same: bool) {
    for (policy, same, different) in [
        ("on_duplicate = 'replay'", "200 replayed", "200"),
        ("remember = '5s'", "409 already_submitted", "200"),
        ("idempotency_key = 'required'", "200 replayed", "422 payload_mismatch"),
    ] {
        for [first, second] in [[first, second], [second, first]] {
            let (app, _) = guarded(&format!("{settings}\n{policy}")).await;
            assert_eq!(first.clone().key("k").call(&app).await.gist(), "200");
            let gist = second.clone().key("k").call(&app).await.gist();
            assert_eq!(
                gist,
                if is_same { same } else { different },
                "{settings} {policy} {second:?}"
            );
        }
    }
}

#[tokio::test]
async fn requests_that_differ_in_what_lock_by_names_are_never_the_same() {
    let order = |uri| post(uri, "ann");
    let tenant = |name: &str| order("/a").header("x-tenant", name);
    for fingerprint in ["bytes", "none"] {
        let by = |part| {
            format!(
                "fingerprint = '{fingerprint}'\nlock_by = ['identity', 'method', 'path', {part}]"
            )
        };
        for part in ["'header:x-tenant'", "{ all = ['header:x-tenant', 'header:x-absent'] }"] {
            check(&by(part), &tenant("1"), &tenant("2"), false).await;
            check(&by(part), &tenant("1"), &order("/a"), false).await;
            check(&by(part), &tenant("1"), &tenant(" 1"), true).await;
        }
        check(&by("'query'"), &order("/a?n=1"), &order("/a?n=2"), false).await;
        check(&by("'body'"), &order("/a").body("1"), &order("/a").body("2"), false).await;
        check(
            &by("'json:/id'"),
            &order("/a").json(r#"{"id":1}"#),
            &order("/a").json(r#"{"id":2}"#),
            false,
        )
        .await;
    }
}

#[tokio::test]
async fn a_header_that_changes_what_is_asked_for_counts_and_its_spelling_does_not() {
    let put = || post("/file", "ann").method("PUT").body("zeros");
    let with = |name: &str, value: &str| put().header(name, value);
    for (name, one, other) in [
        ("content-range", "bytes 0-4/10", "bytes 5-9/10"),
        ("if-match", "\"1\"", "\"2\""),
        ("if-none-match", "*", "\"a,b\""),
        ("destination", "/a", "/b"),
        ("x-http-method-override", "DELETE", "PATCH"),
    ] {
        for settings in ["", "fingerprint = 'none'"] {
            check(settings, &with(name, one), &with(name, other), false).await;
            check(settings, &with(name, one), &put(), false).await;
        }
    }
    let (soap, zipped) = (|action| with("content-type", action), with("content-encoding", "gzip"));
    let proxied = |instance, host| {
        put().without("host").header("host", instance).header("x-forwarded-host", host)
    };
    for (first, second, is_same) in [
        (zipped.clone(), put(), false),
        (zipped, with("content-encoding", " GZip ,"), true),
        (with("content-encoding", "identity"), put(), true),
        (soap("a/b; action=buy"), soap("a/b; action=sell"), false),
        (soap("a/b; action=buy;v=1"), soap("a/b;V=1; charset=utf-8; Action=\"buy\""), true),
        (
            with("if-match", "\"1\",\"2\""),
            with("if-match", "\"1\"").header("if-match", "\"2\""),
            true,
        ),
        (with("if-match", "\"1, 2\""), with("if-match", "\"1,2\""), false),
        (with("accept", "a/b").header("traceparent", "1"), with("traceparent", "2"), true),
        (proxied("app-1:3000", "shop.test"), proxied("app-2:3000", "shop.test:443, lb"), true),
        (proxied("app", "one.test"), proxied("app", "two.test"), false),
        (proxied("app", "one.test"), with("forwarded", "for=a;Host=\"One.test\", host=lb"), true),
    ] {
        check("", &first, &second, is_same).await;
    }
}

#[tokio::test]
async fn pieces_with_equal_bodies_all_run_while_they_overlap() {
    let (_redis, app) =
        Pair::start(|guard| guard.on_duplicate(submit_guard::OnDuplicate::Replay)).await;
    let piece = |n: usize| {
        post("/file", "ann").body("0").header("content-range", format!("bytes {n}-{n}/9"))
    };
    let answers = all((0..9).map(|n| piece(n).taking(5).start(app.nth(n)))).await;
    assert_eq!((count(&answers, "200"), app.probe.log().most_active), (9, 1));
}

#[tokio::test]
async fn several_lines_of_a_header_mean_what_a_proxy_joins_them_into() {
    let (app, _) = guarded("identity = 'header:x-user'\nidempotency_key = 'required'").await;
    let user =
        |lines: &[&str]| lines.iter().fold(anonymous("/a"), |it, line| it.header("x-user", line));
    for (submit, gist) in [
        (user(&["a", "b"]).key("k"), "200"),
        (user(&["a, b"]).key("k"), "200 replayed"),
        (user(&["a, b"]).key("k, k"), "200 replayed"),
        (user(&["a, b"]).key("\"k\",\"k\""), "200 replayed"),
        (user(&["a, b"]).key("\"k\", \"l\""), "400 idempotency_key_invalid"),
        (user(&["a"]).key("k"), "200"),
        // A comma can be part of a name, so no user is taken for another.
        (user(&["a, a"]).key("k"), "200"),
    ] {
        assert_eq!(submit.call(&app).await.gist(), gist, "{submit:?}");
    }
}

#[tokio::test]
async fn an_identity_or_a_key_can_be_made_of_several_values() {
    let (app, guard) = guarded(
        "identity = [{ all = ['header:x-tenant', 'header:x-user'] }, 'cookie:session']\n\
         idempotency_key = 'optional'\nidempotency_from = { all = ['json:/ref', 'json:/kind'] }",
    )
    .await;
    let user = |tenant: &str, user: &str| {
        anonymous("/a").header("x-tenant", tenant).header("x-user", user)
    };
    let (payment, refund) = (r#"{"ref":7,"kind":"pay"}"#, r#"{"ref":7,"kind":"refund"}"#);
    for (submit, gist) in [
        (user("1", "23").json(payment), "200"),
        (user("1", "23").json(refund), "200"),
        (user("1", "23").json(payment), "200 replayed"),
        (user("12", "3").json(payment), "200"),
        (user("", "23").json(payment), "400 identity_required"),
        (user("", "23").header("cookie", "session=ann").json(payment), "200"),
        (user("1", "23").json(r#"{"ref":7}"#), "400 idempotency_key_invalid"),
        (user("1", "23").json("{}"), "200"),
    ] {
        assert_eq!(submit.call(&app).await.gist(), gist, "{submit:?}");
    }
    let identity = Identity::header("x-tenant").and(Identity::header("x-user"));
    let reference = Reference::for_key_parts(&identity, &["1", "23"], &["7", "pay"]);
    assert_eq!(guard.forget(reference).await, Ok(Forgotten::Removed));
}

#[tokio::test]
async fn the_body_is_the_key_of_a_sender_that_gives_no_id() {
    let (app, _) =
        guarded("idempotency_key = 'required'\nidempotency_from = 'body'\nfingerprint = 'json'")
            .await;
    for (uri, body, gist) in [
        ("/hook", r#"{"a":1,"b":2}"#, "200"),
        ("/hook", r#"{"a":2}"#, "200"),
        ("/hook", r#"{"b":2, "a":1}"#, "200 replayed"),
        ("/other", r#"{"a":2}"#, "200"),
        ("/hook", "", "400 idempotency_key_required"),
    ] {
        assert_eq!(post(uri, "ann").json(body).call(&app).await.gist(), gist);
    }
}
