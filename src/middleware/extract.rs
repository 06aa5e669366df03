//! What a handler takes from the guard, and what it gives back.

use std::convert::Infallible;

use axum::{
    extract::FromRequestParts,
    http::request::Parts,
    response::{IntoResponseParts, ResponseParts},
};

use super::LeaseView;

impl<S: Sync> FromRequestParts<S> for LeaseView {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(parts.extensions.get::<Self>().cloned().unwrap_or_default())
    }
}

/// Marks a response as one after which the same request may run again: nothing is remembered,
/// kept or replayed. Use it only where the handler has changed nothing.
///
/// It is a response part, or a value to put in the response's extensions.
///
/// ```
/// use axum::{http::StatusCode, response::IntoResponse};
/// use submit_guard::Retryable;
///
/// async fn pay() -> impl IntoResponse {
///     (StatusCode::SERVICE_UNAVAILABLE, Retryable, "The bank is closed. Nothing was charged.")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retryable;

impl IntoResponseParts for Retryable {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}
