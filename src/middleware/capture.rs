//! What a handler's response means for its submission, and the copy of it that is kept.

use std::mem;

use axum::{body::Body, http::Response};

use super::{
    Retryable,
    answer::encode_head,
    body::{Charge, Limits, read_whole},
    guard::Guard,
};
use crate::submission::{Answer, Outcome};

/// Marks the response that stands in for a handler which a guard further in has dropped.
#[derive(Clone)]
pub(super) struct Dropped;

pub(super) fn outcome_of(response: &Response<Body>) -> Outcome {
    match response.status().as_u16() {
        _ if response.extensions().get::<Retryable>().is_some() => Outcome::Retryable,
        _ if response.extensions().get::<Dropped>().is_some() => Outcome::Unknown,
        200..=399 => Outcome::Success,
        // 408 and 503 are left out: a timeout can cut work short halfway.
        401 | 403 | 404 | 405 | 413 | 425 | 429 => Outcome::NotProcessed,
        _ => Outcome::Failure,
    }
}

/// Copies a response for replay, if it can be had whole and at once. The response stays intact.
pub(super) async fn capture(
    response: &mut Response<Body>,
    guard: &Guard,
    rule: usize,
    keeps_cookies: bool,
) -> Option<Answer<Charge>> {
    let limits = Limits::for_response(&guard.rules.get(rule).policy);
    let head = encode_head(response.status(), response.headers(), keeps_cookies)?;
    let (body, read) = read_whole(mem::take(response.body_mut()), &guard.budget, limits).await;
    *response.body_mut() = body;
    let body = read.ok().filter(|whole| !whole.has_trailers)?.bytes;
    let charge = guard.budget.charge(body.len(), limits.max_buffered)?;
    Some(Answer { head, body, charge })
}
