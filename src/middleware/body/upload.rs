//! A request's body. Whatever the guard has read of it, the handler gets an equal one.

use std::{
    future::poll_fn,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::FutureExt;
use http_body::{Frame, SizeHint};
use tokio::time::{Instant, timeout_at};

use super::{Budget, Buffer, Next, data_of, size_with};
use crate::{middleware::RefusalCode, settings::Policy};

/// An upload must keep up this many bytes a second, and may fall this far behind. Otherwise a few
/// clients could keep the budget for as long as they liked.
const PACE: f64 = 4096.0;
const SLACK: Duration = Duration::from_secs(30);
/// How much of a refused upload is read and dropped, so that its client gets to see the refusal.
const MAX_DISCARDED: u64 = 16 << 20;

pub(in crate::middleware) enum Unread {
    TooLarge(usize),
    OverBudget,
    TooSlow,
    Broken(String),
}

impl Unread {
    /// What the client is told.
    pub(in crate::middleware) fn explain(self) -> (RefusalCode, String) {
        use RefusalCode::{BodyTooLarge, BodyUnreadable, Overloaded};
        match self {
            Self::TooLarge(limit) => {
                (BodyTooLarge, format!("The body is larger than {limit} bytes."))
            }
            Self::OverBudget => {
                (Overloaded, "The server holds too many bodies already. Retry shortly.".into())
            }
            Self::TooSlow => (
                BodyUnreadable,
                format!("The body stalled, or came at under {PACE} bytes a second."),
            ),
            Self::Broken(cause) => {
                (BodyUnreadable, format!("The body could not be read: {cause}."))
            }
        }
    }
}

/// How the handler's reading of an upload stands.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::middleware) enum Reading {
    #[default]
    Moving,
    Waiting,
    Ended,
    Cut,
}

pub(in crate::middleware) struct Upload {
    read: Buffer,
    /// The frame that ended the reading.
    next: Next,
    /// `None` once it has ended.
    rest: Option<Body>,
    /// How much more was promised.
    due: u64,
    observer: Option<Box<dyn Fn(Reading) + Send>>,
}

impl Upload {
    pub(in crate::middleware) fn new(body: Body) -> Self {
        let due = body.size_hint().exact().unwrap_or(0);
        let rest = (!body.is_end_stream()).then_some(body);
        Self { read: Buffer::default(), next: None, rest, due, observer: None }
    }

    /// Whether it has all arrived, so that it cannot be cut any more.
    pub(in crate::middleware) fn has_arrived(&self) -> bool {
        self.rest.is_none() && !matches!(self.next, Some(Err(_)))
    }

    /// Reads it into memory. Dropping the future loses nothing.
    pub(in crate::middleware) async fn read(
        &mut self,
        budget: &Budget,
        policy: &Policy,
    ) -> Result<Bytes, Unread> {
        // A body that the budget could never hold is too large, not a sign of load.
        let limit = policy.max_request_body.min(Buffer::longest(policy.max_buffered));
        let hint = self.size_hint();
        if hint.lower() > limit as u64 {
            return Err(Unread::TooLarge(limit));
        }
        let longest = hint.upper().map_or(limit, |upper| upper.min(limit as u64) as usize);
        let mut deadline = None;
        loop {
            if self.next.is_none() {
                self.next = self.next_in_time(&mut deadline).await?;
            }
            match (data_of(&self.next), &self.next) {
                (Some(data), _) => self.read.push(data, longest, (budget, policy.max_buffered))?,
                (_, Some(Err(error))) => return Err(Unread::Broken(error.to_string())),
                _ => return Ok(self.read.bytes().clone()),
            }
            self.next = None;
        }
    }

    /// Drops it in the background. Closing a connection with bytes unread resets it, and a client
    /// that is still sending would get a broken pipe in place of its response.
    pub(in crate::middleware) fn discard(self) {
        let mut rest = Self { read: Buffer::default(), ..self };
        if rest.rest.is_some() && rest.due <= MAX_DISCARDED {
            tokio::spawn(async move {
                let (mut deadline, mut total) = (None, 0);
                while total <= MAX_DISCARDED
                    && let Ok(next @ Some(Ok(_))) = rest.next_in_time(&mut deadline).await
                {
                    total += data_of(&next).map_or(0, Bytes::len).max(1) as u64;
                    tokio::task::coop::consume_budget().await;
                }
            });
        }
    }

    /// Tells `observer` how the handler gets on with it.
    pub(in crate::middleware) fn observe(&mut self, observer: impl Fn(Reading) + Send + 'static) {
        self.observer = Some(Box::new(observer));
    }

    pub(in crate::middleware) fn into_body(self) -> Body {
        if self.is_end_stream() { Body::empty() } else { Body::new(self) }
    }

    async fn next_in_time(&mut self, deadline: &mut Option<Instant>) -> Result<Next, Unread> {
        let mut next = poll_fn(|cx| self.poll_rest(cx));
        let next = match (&mut next).now_or_never() {
            Some(next) => next,
            None => {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + SLACK);
                timeout_at(deadline, next).await.map_err(|_| Unread::TooSlow)?
            }
        };
        let earned = || Duration::from_secs_f64(data_of(&next).map_or(0, Bytes::len) as f64 / PACE);
        *deadline = deadline.map(|deadline| (deadline + earned()).min(Instant::now() + SLACK));
        Ok(next)
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let next = ready!(Pin::new(&mut *rest).poll_frame(cx));
        self.due = self.due.saturating_sub(data_of(&next).map_or(0, Bytes::len) as u64);
        if data_of(&next).is_none() || (self.due == 0 && rest.is_end_stream()) {
            self.rest = None;
        }
        Poll::Ready(match next {
            // Some ways of hanging up look like an end.
            None if self.due > 0 => Some(Err(axum::Error::new("it ended early"))),
            next => next,
        })
    }
}

impl HttpBody for Upload {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let poll = match mem::take(self.read.bytes()) {
            read if !read.is_empty() => Poll::Ready(Some(Ok(Frame::data(read)))),
            _ if self.next.is_some() => Poll::Ready(self.next.take()),
            _ => self.poll_rest(cx),
        };
        let reading = match &poll {
            Poll::Pending => Reading::Waiting,
            Poll::Ready(Some(Err(_))) => Reading::Cut,
            Poll::Ready(_) if self.has_arrived() => Reading::Ended,
            Poll::Ready(_) => Reading::Moving,
        };
        self.observer.as_ref().inspect(|observer| observer(reading));
        if matches!(reading, Reading::Cut | Reading::Ended) {
            self.observer = None;
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.read.len() == 0 && self.next.is_none() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint);
        size_with(self.read.len() + data_of(&self.next).map_or(0, Bytes::len), rest)
    }
}
