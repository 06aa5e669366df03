//! Responses to and from the bytes in a record: a status, counted headers, then the body.

use std::mem;

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header},
};
use bytes::Buf;

use super::{
    Retryable,
    body::{Charge, Limits, read_whole},
    guard::Guard,
};
use crate::submission::{Answer, Outcome};

const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// An answer with more bytes of headers than this is not kept.
const MAX_HEAD: usize = 64 * 1024;

pub(super) fn outcome(response: &Response<Body>) -> Outcome {
    match response.status().as_u16() {
        _ if response.extensions().get::<Retryable>().is_some() => Outcome::Retryable,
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

fn is_replayable(name: &HeaderName, headers: &HeaderMap) -> bool {
    let is_named_by = |connection: &HeaderValue| {
        let mut names = connection.as_bytes().split(|byte| *byte == b',');
        names.any(|named| named.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    };
    let is_hop_by_hop = matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    );
    !is_hop_by_hop
        && name != header::DATE
        && !headers.get_all(header::CONNECTION).iter().any(is_named_by)
}

pub(super) fn encode_head(
    status: StatusCode,
    headers: &HeaderMap,
    keeps_cookies: bool,
) -> Option<Vec<u8>> {
    let (mut head, mut count) = (Vec::with_capacity(128), 0_u16);
    head.extend([status.as_u16().to_be_bytes(), [0; 2]].as_flattened());
    for (name, value) in headers {
        if is_replayable(name, headers) && (keeps_cookies || name != header::SET_COOKIE) {
            for text in [name.as_ref(), value.as_bytes()] {
                head.extend(u16::try_from(text.len()).ok()?.to_be_bytes());
                head.extend_from_slice(text);
            }
            count = count.checked_add(1)?;
        }
    }
    head[2..4].copy_from_slice(&count.to_be_bytes());
    (head.len() <= MAX_HEAD).then_some(head)
}

pub(super) fn status(mut stored: &[u8]) -> Option<u16> {
    stored.try_get_u16().ok()
}

/// The replay of a stored answer, or `None` if the bytes are not one.
pub(super) fn decode(stored: &Bytes) -> Option<Response<Body>> {
    let mut rest = stored.clone();
    let status = StatusCode::from_u16(rest.try_get_u16().ok()?).ok()?;
    let count = rest.try_get_u16().ok()?;
    let mut text = || {
        let length = usize::from(rest.try_get_u16().ok()?);
        (length <= rest.len()).then(|| rest.split_to(length))
    };
    let mut headers = HeaderMap::new();
    for _ in 0..count {
        let name = HeaderName::from_bytes(&text()?).ok()?;
        headers.try_append(name, HeaderValue::from_maybe_shared(text()?).ok()?).ok()?;
    }
    headers.try_insert(REPLAYED, HeaderValue::from_static("true")).ok()?;
    let mut response = Response::new(Body::from(rest));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Some(response)
}
