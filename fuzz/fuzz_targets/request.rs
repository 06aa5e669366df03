//! Sources, keys and fingerprints: any request is refused twice, or runs once and is replayed.
#![no_main]

mod guarded;

use axum::{body::Body, extract::Request};
use submit_guard::{Builder, Fingerprint, Route, Source};

fn configure(guard: Builder) -> Builder {
    let anywhere = || {
        let in_head = Source::header("k").or(Source::cookie("k")).or(Source::query("k"));
        in_head.or(Source::form("k")).or(Source::json("/k/0")).or(Source::json("/k"))
    };
    let route = Route::new("/{k}").identity(Source::param("k")).fingerprint(Fingerprint::Json);
    guard.identity(anywhere()).idempotency_from(anywhere()).route(route)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let request = || {
        let mut fields = data.splitn(7, |byte| *byte == 0);
        let mut request = Request::post([b"/", fields.next()?].concat());
        let body = fields.next().unwrap_or_default().to_vec();
        for (name, value) in
            ["content-type", "cookie", "k", "host", "accept"].into_iter().zip(fields)
        {
            request = request.header(name, value);
        }
        request.body(Body::from(body)).ok()
    };
    if let (Some(first), Some(second)) = (request(), request()) {
        let outcomes = guarded::outcomes(configure, [first, second]);
        assert!(
            [[(200, false), (200, true)], [(400, false); 2]].contains(&outcomes),
            "{outcomes:?}"
        );
    }
    let _ = String::from_utf8_lossy(data).parse::<Source>();
    let _ = String::from_utf8_lossy(data).parse::<submit_guard::Reference>();
});
