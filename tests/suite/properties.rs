//! Seeded property tests: what is stored comes back, and fingerprints see what they should.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Router,
    body::Body,
    http::{HeaderName, HeaderValue, Response, StatusCode},
};
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::Value;
use submit_guard::{Fingerprint, IdempotencyKey, MemoryStore, SubmitGuardLayer};
use tower::Layer;

use crate::support::*;

fn guard(fingerprint: Fingerprint) -> SubmitGuardLayer {
    let builder = Arc::<Probe>::default().builder(MemoryStore::new());
    builder.idempotency_key(IdempotencyKey::Required).fingerprint(fingerprint).build().unwrap()
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

fn is_same_submission(fingerprint: Fingerprint, shape: [&dyn Fn(Submit) -> Submit; 2]) -> bool {
    let app = Router::new().fallback(async || ()).layer(guard(fingerprint));
    let [first, second] =
        shape.map(|shape| block_on(shape(post("/", "ann").key("k")).call(&app)).gist());
    assert_eq!(first, "200");
    assert!(["200 replayed", "422 payload_mismatch"].contains(&second.as_str()), "{second}");
    second == "200 replayed"
}

fn json(text: &'static str) -> impl Strategy<Value = Value> {
    let leaf =
        prop_oneof![Just(Value::Null), (0..3).prop_map(Value::from), text.prop_map(Value::from)];
    leaf.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            btree_map(text, inner, 0..4).prop_map(Value::from_iter)
        ]
    })
}

/// The same value with other spacing, escapes and member order.
fn respell(value: &Value, random: &mut fastrand::Rng) -> String {
    let string = |text: &str, random: &mut fastrand::Rng| match random.bool() {
        true => Value::from(text).to_string(),
        false => format!(
            "\"{}\"",
            text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect::<String>()
        ),
    };
    match value {
        Value::String(text) => string(text, random),
        Value::Array(items) => format!(
            "[ {}]",
            items.iter().map(|item| respell(item, random)).collect::<Vec<_>>().join(" ,")
        ),
        Value::Object(members) => {
            let spell = |(key, value): (&String, _)| {
                format!("{}\t: {}", string(key, random), respell(value, random))
            };
            let mut members: Vec<_> = members.iter().map(spell).collect();
            random.shuffle(&mut members);
            format!("{{\r\n{} }}", members.join(",\n"))
        }
        other => other.to_string(),
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_answer_is_replayed_as_it_was(
        status in 500..1000_u16,
        headers in vec(("x-[a-c]{1,2}", vec(prop_oneof![0x20..0x7f_u8, 0x80..=0xff_u8], 0..300)), 0..12),
        body in vec(any::<u8>(), 0..3000),
    ) {
        let app = guard(Fingerprint::Bytes).layer(tower::service_fn(move |_| {
            let mut response = Response::new(Body::from(body.clone()));
            *response.status_mut() = StatusCode::from_u16(status).unwrap();
            for (name, value) in &headers {
                response.headers_mut().append(name.parse::<HeaderName>().unwrap(), HeaderValue::from_bytes(value).unwrap());
            }
            async { Ok::<_, Infallible>(response) }
        }));
        let [first, mut again] = [0; 2].map(|_| block_on(post("/", "ann").key("k").call(&app)));
        prop_assert!(again.headers.remove("idempotent-replayed").is_some());
        prop_assert_eq!((first.status, first.body), (again.status, again.body));
        prop_assert!(first.headers.iter().eq(&again.headers));
    }

    #[test]
    fn json_spelling_never_counts(value in json("[a-b\"\\\\:,{} é😀]{0,3}|x{1100}"), seed: u64) {
        let respelt = respell(&value, &mut fastrand::Rng::with_seed(seed));
        let (plain, respelt) = (|s: Submit| s.json(value.to_string()), |s: Submit| s.json(respelt.clone()));
        prop_assert!(is_same_submission(Fingerprint::Json, [&plain, &respelt]));
    }

    #[test]
    fn json_content_always_counts(a in json("[a\" ]?|x{1100}"), b in json("[a\" ]?|x{1100}")) {
        let (first, second) = (|s: Submit| s.json(a.to_string()), |s: Submit| s.json(b.to_string()));
        prop_assert_eq!(is_same_submission(Fingerprint::Json, [&first, &second]), a == b);
    }

    #[test]
    fn only_the_boundary_of_a_multipart_body_does_not_count(
        boundaries in ["[A-Z-]{0,6}Q", "[A-Z-]{0,6}Q"],
        files in ["(a|\r\n|--){0,2}", "(a|\r\n|--){0,2}"],
    ) {
        let (first, second) = (|s: Submit| s.upload(&boundaries[0], &files[0]), |s: Submit| s.upload(&boundaries[1], &files[1]));
        prop_assert_eq!(is_same_submission(Fingerprint::Bytes, [&first, &second]), files[0] == files[1]);
    }

    #[test]
    fn bytes_cannot_move_between_parts_of_a_fingerprint(cuts in [(0..3_usize, 0..3_usize), (0..3_usize, 0..3_usize)]) {
        let shape = |(query, media_type): (usize, usize)| move |_| {
            let submit = post(&format!("/?{}", "a".repeat(query)), "ann").key("k");
            submit.header("content-type", "a".repeat(media_type)).body("a".repeat(4 - query - media_type))
        };
        prop_assert_eq!(is_same_submission(Fingerprint::Bytes, [&shape(cuts[0]), &shape(cuts[1])]), cuts[0] == cuts[1]);
    }
}
