use std::convert::Infallible;

use axum::{body::Body, extract::Request, response::Response};
use submit_guard::{Builder, IdempotencyKey, MemoryStore, SubmitGuardLayer};
use tower::{Layer, ServiceExt, service_fn};

/// For each request in turn, its status and whether it was replayed.
pub fn outcomes(configure: fn(Builder) -> Builder, requests: [Request; 2]) -> [(u16, bool); 2] {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let builder =
        SubmitGuardLayer::builder(MemoryStore::new()).idempotency_key(IdempotencyKey::Required);
    let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let service = configure(builder).build().unwrap().layer(handler);
    requests.map(|request| {
        let response = runtime.block_on(service.clone().oneshot(request)).unwrap();
        (response.status().as_u16(), response.headers().contains_key("idempotent-replayed"))
    })
}
