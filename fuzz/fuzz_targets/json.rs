//! The JSON fingerprint against serde_json: bodies that it tells apart are never one submission.
#![no_main]

mod guarded;

use axum::{body::Body, extract::Request};
use serde_json::Value;
use submit_guard::{Fingerprint, Identity};

fn is_same(bodies: [&[u8]; 2]) -> bool {
    let request = |body: &[u8]| {
        Request::post("/").header("idempotency-key", "k").body(Body::from(body.to_vec())).unwrap()
    };
    guarded::outcomes(
        |guard| guard.identity(Identity::fixed("a")).fingerprint(Fingerprint::Json),
        bodies.map(request),
    )[1]
    .1
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut halves = data.splitn(2, |byte| *byte == 0);
    let bodies = [halves.next().unwrap_or_default(), halves.next().unwrap_or_default()];
    let are_same = is_same(bodies);
    if let [Ok(first), Ok(second)] = bodies.map(serde_json::from_slice::<Value>) {
        assert!(!are_same || first == second);
        assert!(is_same([first.to_string().as_bytes(), format!("{first:#}").as_bytes()]));
    }
});
