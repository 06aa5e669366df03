//! A guarded request from the start of its handler until its release is acknowledged.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{
    BoxError, Extension,
    body::{Body, Bytes, HttpBody},
    http::{Request, Response, StatusCode},
    response::IntoResponse,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tower::Service;
use tracing::{Instrument, Span};

use super::{
    EventKind,
    capture::{Dropped, capture, outcome_of},
    event::Reporter,
    guard::Guard,
    lease_view::Scope,
};
use crate::{
    lock::Released,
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

/// An attempt whose inner service has been called.
struct Started {
    attempt: Option<Attempt>,
    scope: Arc<Scope>,
    /// The guard and rule, if the answer may be replayed.
    keeper: Option<(Arc<Guard>, usize)>,
}

impl Started {
    /// Keeps what is to be kept of the handler's result, and releases the lock.
    async fn conclude<E>(
        mut self,
        mut handled: Result<Result<Response<Body>, E>, Panic>,
    ) -> Ending<E> {
        if let (Some(attempt), Ok(Ok(response))) = (&mut self.attempt, &mut handled) {
            let outcome = outcome_of(response);
            let answer = match self.keeper.as_ref().filter(|_| attempt.wants_answer(outcome)) {
                // Boxed, or every request in flight would carry room for it.
                Some((guard, rule)) => {
                    Box::pin(capture(response, guard, *rule, !attempt.is_keyed())).await
                }
                None => None,
            };
            attempt.record(outcome, answer);
        }
        let released = OptionFuture::from(self.attempt.take().map(Attempt::finish)).await;
        Ending { handled, released: released.unwrap_or(Ok(Released::Held)) }
    }
}

impl Drop for Started {
    /// While a guard further in holds the request up, no handler has begun.
    fn drop(&mut self) {
        if let Some(attempt) = self.attempt.as_mut().filter(|_| self.scope.is_held_up()) {
            attempt.record::<()>(Outcome::Retryable, None);
        }
    }
}

/// Polls the handler in place, and moves it to a task if it is dropped first.
pub(super) struct Running<E: 'static> {
    /// `None` once it has ended, and while it is being polled, in case that panics.
    work: Option<BoxFuture<'static, Ending<E>>>,
    /// Inside another guard, which may carry on without the client: when the handler is to stop.
    unwanted: Option<BoxFuture<'static, ()>>,
    scope: Arc<Scope>,
    reporter: Reporter,
    span: Span,
}

impl<E> Running<E> {
    pub(super) fn start<S, B>(
        reporter: Reporter,
        mut attempt: Attempt,
        scope: Arc<Scope>,
        mut inner: S,
        request: Request<Body>,
    ) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>, Error = E, Future: Send + 'static>,
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        E: Send,
    {
        reporter.report(attempt.outage().map_or(EventKind::Admitted, EventKind::PassedOutage));
        attempt.start();
        let keeper = attempt
            .wants_answer(Outcome::Success)
            .then(|| (Arc::clone(&reporter.guard), reporter.rule));
        let started = Started { attempt: Some(attempt), scope: Arc::clone(&scope), keeper };
        let conclude = |handled: Result<Result<Response<B>, E>, Panic>| {
            started.conclude(handled.map(|result| result.map(|response| response.map(Body::new))))
        };
        // A panic is held back only until the lock is free.
        let work: BoxFuture<'_, _> = match catch_unwind(AssertUnwindSafe(|| inner.call(request))) {
            Ok(handler) => Box::pin(AssertUnwindSafe(handler).catch_unwind().then(conclude)),
            Err(panic) => Box::pin(conclude(Err(panic))),
        };
        let unwanted = scope
            .outer
            .client_gone()
            .map(|gone| until_unwanted(gone.clone(), reporter.clone()).boxed());
        Self { work: Some(work), unwanted, scope, reporter, span: Span::current() }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Body>, E>> {
        let mut work = self.work.take().expect("a response future is not polled after it ends");
        let poll = work.as_mut().poll(cx);
        if poll.is_pending()
            && self.unwanted.as_mut().is_some_and(|it| it.poll_unpin(cx).is_ready())
        {
            return Poll::Ready(Ok(
                (StatusCode::SERVICE_UNAVAILABLE, Extension(Dropped)).into_response()
            ));
        }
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
        self.scope.client_gone().cancel();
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

async fn until_unwanted(client_gone: CancellationToken, reporter: Reporter) {
    client_gone.cancelled().await;
    if reporter.policy().on_disconnect == OnDisconnect::Cancel {
        return reporter.report(EventKind::Cancelled);
    }
    tokio::time::sleep(reporter.policy().finish_timeout).await;
    reporter.report(EventKind::FinishTimedOut);
}
