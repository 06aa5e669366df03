//! Reads a body into memory within limits, and hands on an equal body whether or not that worked.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::FutureExt;
use http_body::{Frame, SizeHint};
use tokio::time::{Instant, timeout_at};

use super::RefusalCode;
use crate::settings::Policy;

/// A client that stalls must not keep its share of the budget for ever.
const REQUEST_PATIENCE: Duration = Duration::from_secs(60);
/// Enough for a file or a proxied answer of known length. Anything slower is a stream.
const RESPONSE_PATIENCE: Duration = Duration::from_millis(50);

/// Counts the bytes of all bodies that a layer holds.
#[derive(Debug, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

/// A share of the [`Budget`], returned when it is dropped.
pub(super) struct Charge {
    used: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    pub(super) fn charge(&self, bytes: usize, limit: usize) -> Option<Charge> {
        let mut charge = Charge { used: Arc::clone(&self.0), bytes: 0 };
        charge.grow_to(bytes, limit).then_some(charge)
    }
}

impl Charge {
    fn grow_to(&mut self, bytes: usize, limit: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let add = |used: usize| used.checked_add(more).filter(|total| *total <= limit);
        let fits =
            more == 0 || self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.bytes += if fits { more } else { 0 };
        fits
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    max_length: usize,
    pub(super) max_buffered: usize,
    patience: Duration,
    needs_known_length: bool,
}

impl Limits {
    pub(super) fn for_request(policy: &Policy) -> Self {
        let (max_length, max_buffered) = (policy.max_request_body, policy.max_buffered);
        // A body that the budget could never hold is too large, not a sign of load.
        let max_length = max_length.min(max_buffered);
        Self { max_length, max_buffered, patience: REQUEST_PATIENCE, needs_known_length: false }
    }

    pub(super) fn for_response(policy: &Policy) -> Self {
        let (max_length, max_buffered) = (policy.max_stored_response, policy.max_buffered);
        Self { max_length, max_buffered, patience: RESPONSE_PATIENCE, needs_known_length: true }
    }
}

pub(super) struct Whole {
    pub(super) bytes: Bytes,
    pub(super) has_trailers: bool,
}

pub(super) enum Unread {
    TooLarge,
    OverBudget,
    TooSlow,
    Broken(String),
}

impl Unread {
    /// What a client is told when its request's body is the one unread.
    pub(super) fn explain(self, limits: Limits) -> (RefusalCode, String) {
        match self {
            Self::TooLarge => (
                RefusalCode::BodyTooLarge,
                format!("The body is larger than {} bytes.", limits.max_length),
            ),
            Self::OverBudget => (
                RefusalCode::Overloaded,
                "The server holds too many bodies already. Retry shortly.".into(),
            ),
            Self::TooSlow => (
                RefusalCode::BodyUnreadable,
                format!("The body stalled for {} s.", limits.patience.as_secs()),
            ),
            Self::Broken(cause) => {
                (RefusalCode::BodyUnreadable, format!("The body could not be read: {cause}."))
            }
        }
    }
}

type Next = Option<Result<Frame<Bytes>, axum::Error>>;

pub(super) async fn read_whole(
    mut body: Body,
    budget: &Budget,
    limits: Limits,
) -> (Body, Result<Whole, Unread>) {
    let hint = body.size_hint();
    if hint.lower() > limits.max_length as u64
        || (limits.needs_known_length && hint.exact().is_none())
    {
        return (body, Err(Unread::TooLarge));
    }
    let longest = hint
        .upper()
        .map_or(limits.max_length, |upper| upper.min(limits.max_length as u64) as usize);
    let mut buffer = Buffer { first: Bytes::new(), joined: Vec::new(), longest };
    let mut charge = Charge { used: Arc::clone(&budget.0), bytes: 0 };
    let mut deadline = None;
    let (next, stop): (Next, _) = loop {
        let mut next = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx));
        let next = match (&mut next).now_or_never() {
            Some(next) => next,
            None => match timeout_at(
                *deadline.get_or_insert_with(|| Instant::now() + limits.patience),
                next,
            )
            .await
            {
                Ok(next) => next,
                Err(_) => break (None, Some(Unread::TooSlow)),
            },
        };
        // A slow upload is welcome while it moves. A slow answer would delay its client.
        deadline = deadline.filter(|_| limits.needs_known_length);
        let pushed = match next.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(data))) => buffer.push(data, &mut charge, limits),
            Some(Err(error)) => Err(Unread::Broken(error.to_string())),
            Some(Ok(None)) | None => break (next, None),
        };
        if let Err(cause) = pushed {
            break (next, Some(cause));
        }
    };
    let bytes = if buffer.joined.is_empty() { buffer.first } else { buffer.joined.into() };
    let whole = Whole { bytes: bytes.clone(), has_trailers: next.is_some() };
    let rest = stop.is_some().then_some(body);
    (Body::new(Rejoined { read: bytes, next, rest, _charge: charge }), stop.map_or(Ok(whole), Err))
}

/// Most bodies come in one piece, which needs no copy.
struct Buffer {
    first: Bytes,
    joined: Vec<u8>,
    longest: usize,
}

impl Buffer {
    fn push(&mut self, data: &Bytes, charge: &mut Charge, limits: Limits) -> Result<(), Unread> {
        let length = self.first.len() + self.joined.len() + data.len();
        if length > limits.max_length {
            return Err(Unread::TooLarge);
        }
        // Room follows the bytes that have come, not the length that was promised.
        let is_first = length == data.len();
        let room = match self.joined.capacity() {
            _ if is_first => length,
            room if room >= length => room,
            room => (room * 2).min(self.longest).max(length),
        };
        if !charge.grow_to(room, limits.max_buffered) {
            return Err(Unread::OverBudget);
        }
        if is_first {
            self.first = data.clone();
        } else {
            self.joined.reserve_exact(room - self.joined.len());
            self.joined.extend_from_slice(&std::mem::take(&mut self.first));
            self.joined.extend_from_slice(data);
        }
        Ok(())
    }
}

/// What was read, the frame that ended the reading, and whatever is still to come.
struct Rejoined {
    read: Bytes,
    next: Next,
    rest: Option<Body>,
    _charge: Charge,
}

impl HttpBody for Rejoined {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if !self.read.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.read)))));
        }
        match (self.next.take(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (next, _) => Poll::Ready(next),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty()
            && self.next.is_none()
            && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let next = self.next.as_ref().and_then(|next| next.as_ref().ok()?.data_ref());
        let held = (self.read.len() + next.map_or(0, Bytes::len)) as u64;
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(held));
        rest.upper().into_iter().for_each(|upper| hint.set_upper(upper.saturating_add(held)));
        hint
    }
}
