use std::{
    mem,
    sync::Arc,
    task::{Context, Poll},
};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    http::{Request, Response},
};
use tower::Service;

use super::{ResponseFuture, admission::Admission, guard::Guard};
use crate::request::full_uri;

/// The service that [`SubmitGuardLayer`](crate::SubmitGuardLayer) makes.
#[derive(Clone, Debug)]
pub struct SubmitGuard<S> {
    pub(super) inner: S,
    pub(super) guard: Arc<Guard>,
}

impl<S, In, Out> Service<Request<In>> for SubmitGuard<S>
where
    S: Service<Request<Body>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
    In: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (request, rules) = (request.map(Body::new), &self.guard.rules);
        let find =
            || rules.find(request.method(), full_uri(request.uri(), request.extensions()).path());
        let Some(rule) = rules.may_guard(request.method()).then(find).flatten() else {
            return ResponseFuture::passed(self.inner.call(request));
        };
        let (parts, body) = request.into_parts();
        if self.guard.hooks.exclude_if.iter().any(|excludes| excludes(&parts)) {
            return ResponseFuture::passed(self.inner.call(Request::from_parts(parts, body)));
        }

        // Take the service that was polled ready, and leave a clone behind.
        let clone = self.inner.clone();
        let mut inner = mem::replace(&mut self.inner, clone);
        if rules.get(rule).policy.may_wait() {
            // A clone has no permit. A waiter that kept one could starve the holder it waits for.
            inner = inner.clone();
        }
        ResponseFuture::admitting(Box::pin(
            Admission::new(&self.guard, rule, parts, body).decide(inner),
        ))
    }
}
