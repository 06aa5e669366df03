//! A guarded request from the start of its handler until its release is acknowledged.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    http::{Request, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::runtime::Handle;
use tower::Service;
use tracing::{Instrument, Span};

use super::{
    EventKind,
    capture::{capture, outcome_of},
    event::Reporter,
    guard::Guard,
};
use crate::{
    lock::{LeaseView, Released},
    settings::OnDisconnect,
    store::StoreError,
    submission::{Attempt, Outcome},
};

type Panic = Box<dyn Any + Send>;

struct Ending<E> {
    handled: Result<Result<Response<Body>, E>, Panic>,
    released: Result<Released, StoreError>,
}

impl<E> Ending<E> {
    fn deliver(self, reporter: &Reporter) -> Result<Response<Body>, E> {
        match self.released {
            Ok(Released::Lost) => reporter.report(EventKind::LeaseLost),
            Ok(_) => {}
            Err(error) => reporter.report(EventKind::ReleaseFailed(&error)),
        }
        self.handled.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// Keeps what is to be kept of the handler's result, and releases the lock. `keeper` is the guard
/// and rule, for an attempt whose answer may be replayed.
#[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
fn conclude<E>(
    mut handled: Result<Result<Response<Body>, E>, Panic>,
    attempt: Attempt,
    keeper: Option<(Arc<Guard>, usize)>,
) -> impl Future<Output = Ending<E>> {
    async move {
        let (mut outcome, mut answer) = (Outcome::Unknown, None);
        if let Ok(Ok(response)) = &mut handled {
            outcome = outcome_of(response);
            if let Some((guard, rule)) = keeper.as_ref().filter(|_| attempt.wants_answer(outcome)) {
                answer = Box::pin(capture(response, guard, *rule, !attempt.is_keyed())).await;
            }
        }
        let released = attempt.finish(outcome, answer).await;
        Ending { handled, released }
    }
}

/// Polls the handler in place, and moves it to a task if it is dropped first.
pub(super) struct Running<E: 'static> {
    /// `None` once it has ended, and while it is being polled, in case that panics.
    work: Option<BoxFuture<'static, Ending<E>>>,
    reporter: Reporter,
    span: Span,
}

impl<E> Running<E> {
    pub(super) fn start<S, B>(
        reporter: Reporter,
        mut attempt: Attempt,
        mut inner: S,
        mut request: Request<Body>,
    ) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>, Error = E, Future: Send + 'static>,
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        E: Send,
    {
        reporter.report(attempt.outage().map_or(EventKind::Admitted, EventKind::PassedOutage));
        attempt.start(request.extensions_mut().get_or_insert_default::<LeaseView>());
        let keeper =
            attempt.may_want_answer().then(|| (Arc::clone(&reporter.guard), reporter.rule));
        let conclude = |handled: Result<Result<Response<B>, E>, Panic>| {
            conclude(
                handled.map(|result| result.map(|response| response.map(Body::new))),
                attempt,
                keeper,
            )
        };
        // A panic is held back only until the lock is free.
        let work: BoxFuture<'_, _> = match catch_unwind(AssertUnwindSafe(|| inner.call(request))) {
            Ok(handler) => Box::pin(AssertUnwindSafe(handler).catch_unwind().then(conclude)),
            Err(panic) => Box::pin(conclude(Err(panic))),
        };
        Self { work: Some(work), reporter, span: Span::current() }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Body>, E>> {
        let mut work = self.work.take().expect("a response future is not polled after it ends");
        let poll = work.as_mut().poll(cx);
        self.work = poll.is_pending().then_some(work);
        Poll::Ready(ready!(poll).deliver(&self.reporter))
    }
}

impl<E> Drop for Running<E> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        let reporter = self.reporter.clone();
        let finishes = reporter.policy().on_disconnect == OnDisconnect::Finish;
        let Some(runtime) = Handle::try_current().ok().filter(|_| finishes) else {
            return self.span.in_scope(|| reporter.report(EventKind::Cancelled));
        };
        let finish = async move {
            reporter.report(EventKind::Detached);
            match tokio::time::timeout(reporter.policy().finish_timeout, work).await {
                Ok(ending) => drop(ending.deliver(&reporter)),
                Err(_) => reporter.report(EventKind::FinishTimedOut),
            }
        };
        runtime.spawn(finish.instrument(self.span.clone()));
    }
}
