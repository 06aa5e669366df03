use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    http::Response,
};
use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;

use super::{admission::Decision, running::Running};

pin_project! {
    /// The response future of [`SubmitGuard`](crate::SubmitGuard).
    ///
    /// If it is dropped once the handler has started, the handler finishes in a task of its own,
    /// unless [`OnDisconnect::Cancel`](crate::OnDisconnect::Cancel) is set.
    pub struct ResponseFuture<F, E: 'static> {
        #[pin]
        stage: Stage<F, E>,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F, E: 'static> {
        Passed { #[pin] handler: F },
        Admitting { decision: BoxFuture<'static, Decision<F, E>> },
        Running { running: Running<E> },
    }
}

impl<F, E> ResponseFuture<F, E> {
    pub(super) fn passed(handler: F) -> Self {
        Self { stage: Stage::Passed { handler } }
    }

    pub(super) fn admitting(decision: BoxFuture<'static, Decision<F, E>>) -> Self {
        Self { stage: Stage::Admitting { decision } }
    }
}

impl<F, B, E> Future for ResponseFuture<F, E>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<Body>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut stage = self.project().stage;
        loop {
            let next = match stage.as_mut().project() {
                StageProjection::Passed { handler } => {
                    return handler.poll(cx).map_ok(|response| response.map(Body::new));
                }
                StageProjection::Running { running } => return running.poll(cx),
                StageProjection::Admitting { decision } => match ready!(decision.as_mut().poll(cx))
                {
                    Decision::Answer(result) => return Poll::Ready(result),
                    Decision::Pass(handler) => Stage::Passed { handler },
                    Decision::Run(running) => Stage::Running { running },
                },
            };
            stage.set(next);
        }
    }
}

impl<F, E> fmt::Debug for ResponseFuture<F, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
