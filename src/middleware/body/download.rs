//! A response's body, whose work may not be over when the handler returns.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::{FutureExt, future::BoxFuture};
use http_body::SizeHint;

use super::{Next, data_of, size_with};

pub(in crate::middleware) enum Peeked {
    Whole(Bytes),
    Streaming(Download),
}

/// Follows a streamed body. It is dropped unfinished if the client leaves.
pub(in crate::middleware) trait OnEnd: Send {
    fn copy(&mut self, data: &Bytes);
    /// The client sees the end once this is done.
    fn end(self: Box<Self>, is_whole: bool) -> BoxFuture<'static, ()>;
}

pub(in crate::middleware) struct Download {
    /// A frame that has been taken from the rest.
    held: Option<Next>,
    rest: Body,
    /// With a known length, a client takes the last byte for the end.
    due: Option<u64>,
    state: State,
}

enum State {
    Passing,
    Following(Box<dyn OnEnd>),
    Ending(BoxFuture<'static, ()>),
}

impl Download {
    /// Takes the first frame if it is ready, which for most bodies is all of it.
    pub(in crate::middleware) fn peek(mut rest: Body, declared_length: Option<u64>) -> Peeked {
        let due = rest.size_hint().exact().or(declared_length);
        let held = match rest.is_end_stream() {
            true => Some(None),
            false => poll_fn(|cx| Pin::new(&mut rest).poll_frame(cx)).now_or_never(),
        };
        match held.as_ref().map(|first| (first, data_of(first))) {
            Some((None, _)) => Peeked::Whole(Bytes::new()),
            Some((_, Some(data))) if rest.is_end_stream() => Peeked::Whole(data.clone()),
            _ => Peeked::Streaming(Self { held, rest, due, state: State::Passing }),
        }
    }

    pub(in crate::middleware) fn followed_by(self, follower: impl OnEnd + 'static) -> Self {
        Self { state: State::Following(Box::new(follower)), ..self }
    }
}

impl HttpBody for Download {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if let State::Ending(ending) = &mut self.state {
            ready!(ending.poll_unpin(cx));
            self.state = State::Passing;
        }
        let next = match self.held.take() {
            Some(next) => next,
            None => ready!(Pin::new(&mut self.rest).poll_frame(cx)),
        };
        let Self { rest, due, state: State::Following(follower), .. } = &mut *self else {
            return Poll::Ready(next);
        };
        if let Some(data) = data_of(&next) {
            follower.copy(data);
            *due = due.map(|due| due.saturating_sub(data.len() as u64));
            if *due != Some(0) && !rest.is_end_stream() {
                return Poll::Ready(next);
            }
        }
        let is_whole =
            due.is_none_or(|due| due == 0) && (next.is_none() || data_of(&next).is_some());
        if let State::Following(follower) = std::mem::replace(&mut self.state, State::Passing) {
            (self.state, self.held) = (State::Ending(follower.end(is_whole)), Some(next));
        }
        self.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_none() && matches!(self.state, State::Passing) && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        size_with(self.held.as_ref().and_then(data_of).map_or(0, Bytes::len), self.rest.size_hint())
    }
}
