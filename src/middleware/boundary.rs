//! Lets a guard cover layers that must stand outside it.

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    http::{Request, Response},
};
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tower::{Layer, Service};

use super::{
    LeaseView,
    lease_view::Scope,
    running::{Running, stand_in},
    started::Started,
};
use crate::settings::Policy;

/// Moves the outer edge of every guard inside it to where it stands.
///
/// A layer that writes after the handler, such as sessions or a transaction, belongs inside the
/// guard. Where it cannot be, put this outside that layer. The layers between then finish after a
/// hang-up as the handler does, they run under the lock, and the answer is recorded as they leave it.
///
/// ```
/// use axum::{Router, handler::Handler, routing::post};
/// use submit_guard::{BoundaryLayer, SubmitGuardLayer};
/// use tower_sessions::{MemoryStore, SessionManagerLayer};
///
/// fn app(guard: SubmitGuardLayer) -> Router {
///     let checkout = async || "ordered";
///     Router::new()
///         .route("/checkout", post(checkout.layer(guard)))
///         .layer(SessionManagerLayer::new(MemoryStore::default()))
///         .layer(BoundaryLayer::new())
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct BoundaryLayer;

impl BoundaryLayer {
    /// It has no settings: each guard keeps its own.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for BoundaryLayer {
    type Service = Boundary<S>;

    fn layer(&self, inner: S) -> Boundary<S> {
        Boundary { inner }
    }
}

/// The service that [`BoundaryLayer`] makes.
#[derive(Clone, Debug)]
pub struct Boundary<S> {
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for Boundary<S>
where
    S: Service<
            Request<In>,
            Response = Response<Out>,
            Future: Send + 'static,
            Error: Send + 'static,
        >,
    Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoundaryFuture<S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let scope = Scope::of_boundary(request.extensions_mut().remove().unwrap_or_default());
        request.extensions_mut().insert(LeaseView(Some(Arc::clone(&scope))));
        let inner = self.inner.call(request).map_ok(|response| response.map(Body::new));
        BoundaryFuture(Running::new(Box::pin(run(inner, Open(Arc::clone(&scope)))), scope))
    }
}

/// The response future of [`Boundary`].
pub struct BoundaryFuture<E: 'static>(Running<E>);

impl<E> Future for BoundaryFuture<E> {
    type Output = Result<Response<Body>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().0.poll(cx)
    }
}

impl<E> fmt::Debug for BoundaryFuture<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoundaryFuture").finish_non_exhaustive()
    }
}

/// What the guards inside a boundary leave with it.
#[derive(Default)]
pub(super) struct Deposits(Mutex<State>);

#[derive(Default)]
struct State {
    /// How long to go on without a client. `None` until a guard has started its handler.
    patience: Option<Duration>,
    /// The innermost first.
    started: SmallVec<[Box<Started>; 1]>,
    replay: Option<Response<Body>>,
    is_closed: bool,
}

impl Deposits {
    pub(super) fn extend(&self, policy: &Policy) {
        // The guard stops its own handler in time. The layers between get a little longer.
        let mut state = self.0.lock();
        state.patience = state.patience.max(Some(policy.finish_timeout + Duration::from_secs(1)));
    }

    /// Gives it back if the boundary has already answered.
    pub(super) fn keep(&self, started: Box<Started>) -> Option<Box<Started>> {
        let mut state = self.0.lock();
        if state.is_closed {
            return Some(started);
        }
        state.started.push(started);
        None
    }

    /// A replay already has all that the layers between would add to it.
    pub(super) fn answer_with(&self, replay: Option<Response<Body>>) {
        self.0.lock().replay = replay;
    }
}

/// Closes its boundary, at the latest as it is dropped.
struct Open(Arc<Scope>);

impl Open {
    fn close(&self) -> State {
        let closed = || State { is_closed: true, ..State::default() };
        self.0.deposits.as_ref().map_or_else(closed, |it| mem::replace(&mut it.0.lock(), closed()))
    }

    async fn until_unwanted(&self) {
        self.0.until_client_gone().await;
        let patience = self.0.deposits.as_ref().and_then(|deposits| deposits.0.lock().patience);
        futures_util::future::OptionFuture::from(patience.map(tokio::time::sleep)).await;
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.close();
    }
}

async fn run<E>(
    inner: impl Future<Output = Result<Response<Body>, E>>,
    boundary: Open,
) -> Result<Response<Body>, E> {
    let result = tokio::select! {
        biased;
        () = boundary.until_unwanted() => Ok(stand_in(false)),
        result = inner => result,
    };
    let State { started, replay, .. } = boundary.close();
    let mut result = result.map(|response| replay.unwrap_or(response));
    for started in started {
        match &mut result {
            Ok(response) => started.conclude(response).await,
            Err(_) => started.release().await,
        }
    }
    result
}
