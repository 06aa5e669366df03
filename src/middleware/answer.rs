//! Responses to and from the bytes in a record: a status, counted headers, then the body.

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header},
};
use bytes::Buf;

const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// An answer with more bytes of headers than this is not kept.
const MAX_HEAD: usize = 64 * 1024;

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
