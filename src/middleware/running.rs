//! Work that is polled in place, and goes on in a task if its client leaves.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
};

use axum::{
    BoxError, Extension,
    body::{Body, Bytes, HttpBody},
    http::{Request, Response, StatusCode},
    response::IntoResponse,
};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::runtime::Handle;
use tower::Service;
use tracing::{Instrument, Span};

use super::{
    EventKind,
    event::Reporter,
    lease_view::Scope,
    outcome::Dropped,
    started::{BeingCopied, Started},
};
use crate::settings::OnDisconnect;

pub(super) struct Running<E: 'static> {
    /// `None` once it has ended, and while it is being polled, in case that panics.
    work: Option<BoxFuture<'static, Result<Response<Body>, E>>>,
    scope: Arc<Scope>,
    span: Span,
}

impl<E> Running<E> {
    /// `work` is to end by itself, in good time after [`Scope::until_client_gone`].
    pub(super) fn new(
        work: BoxFuture<'static, Result<Response<Body>, E>>,
        scope: Arc<Scope>,
    ) -> Self {
        Self { work: Some(work), scope, span: Span::current() }
    }

    /// Calls a guarded handler.
    pub(super) fn start<S, B>(started: Box<Started>, mut inner: S, request: Request<Body>) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>, Error = E, Future: Send + 'static>,
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        E: Send,
    {
        let scope = Arc::clone(&started.scope);
        scope.outer.boundary().inspect(|boundary| boundary.extend(started.reporter.policy()));
        // A panic is held back only until the lock is free.
        let work: BoxFuture<'_, _> = match catch_unwind(AssertUnwindSafe(|| inner.call(request))) {
            Ok(handler) => Box::pin(run(Box::pin(handler), started)),
            Err(panic) => Box::pin(started.release().map(|()| resume_unwind(panic))),
        };
        Self::new(work, scope)
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Body>, E>> {
        let mut work = self.work.take().expect("a response future is not polled after it ends");
        let poll = work.as_mut().poll(cx);
        self.work = poll.is_pending().then_some(work);
        poll
    }
}

impl<E> Drop for Running<E> {
    fn drop(&mut self) {
        let (Some(work), Ok(runtime)) = (self.work.take(), Handle::try_current()) else { return };
        self.scope.detach();
        let finish = work.map(Result::ok).then(async |response| {
            let Some(response) = response else { return };
            // The client's retry is to get this answer, which is not stored until it has been read.
            if let Some(&BeingCopied(patience)) = response.extensions().get() {
                let _ = tokio::time::timeout(patience, read_to_end(response.into_body())).await;
            }
        });
        runtime.spawn(finish.instrument(self.span.clone()));
    }
}

async fn read_to_end(mut body: Body) {
    while let Some(Ok(_)) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
        tokio::task::coop::consume_budget().await;
    }
}

async fn run<B, E>(
    handler: Pin<Box<impl Future<Output = Result<Response<B>, E>>>>,
    started: Box<Started>,
) -> Result<Response<Body>, E>
where
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let handled = tokio::select! {
        biased;
        () = until_unwanted(&started.scope, &started.reporter) => None,
        handled = AssertUnwindSafe(handler).catch_unwind() => {
            Some(handled.map(|result| result.map(|response| response.map(Body::new))))
        }
    };
    // What is needed only at the end is boxed, or every request in flight would carry room for it.
    Box::pin(end(handled, started)).await
}

/// `handled` is `None` if the handler was dropped.
async fn end<E>(
    handled: Option<thread::Result<Result<Response<Body>, E>>>,
    started: Box<Started>,
) -> Result<Response<Body>, E> {
    match handled {
        Some(Ok(Ok(mut response))) => {
            if let Some(started) = started.defer_to_boundary() {
                started.conclude(&mut response).await;
            }
            Ok(response)
        }
        failed => {
            let has_come_to_nothing = started.scope.has_come_to_nothing();
            started.release().await;
            let handled = failed.unwrap_or_else(|| Ok(Ok(stand_in(has_come_to_nothing))));
            handled.unwrap_or_else(|panic| resume_unwind(panic))
        }
    }
}

/// What the layers further out get in place of a dropped handler's response.
pub(super) fn stand_in(has_come_to_nothing: bool) -> Response<Body> {
    let retryable = has_come_to_nothing.then_some(super::Retryable);
    (StatusCode::SERVICE_UNAVAILABLE, Extension(Dropped), retryable, ()).into_response()
}

async fn until_unwanted(scope: &Scope, reporter: &Reporter) {
    scope.until_client_gone().await;
    if reporter.policy().on_disconnect == OnDisconnect::Cancel {
        return reporter.report(EventKind::Cancelled);
    }
    reporter.report(EventKind::Detached);
    Box::pin(tokio::time::sleep(reporter.policy().finish_timeout)).await;
    reporter.report(EventKind::FinishTimedOut);
}
