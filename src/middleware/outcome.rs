//! What a response means for its submission.

use axum::{body::Body, http::Response};

use super::{Retryable, answer};
use crate::submission::{AnswerFacts, Outcome};

/// Marks the response that stands in for a handler which a guard further in has dropped.
#[derive(Clone)]
pub(super) struct Dropped;

pub(super) fn outcome_of(response: &Response<Body>) -> Outcome {
    match response.status().as_u16() {
        _ if response.extensions().get::<Retryable>().is_some() => Outcome::Retryable,
        _ if response.extensions().get::<Dropped>().is_some() => Outcome::Unknown,
        // 307 and 308 ask for the same request elsewhere. 408 and 503 are left out: a timeout can
        // cut work short halfway.
        307 | 308 | 401 | 403 | 404 | 405 | 413 | 425 | 429 => Outcome::NotProcessed,
        200..=399 => Outcome::Success,
        _ => Outcome::Failure,
    }
}

/// Whether the status says that the request was at fault, and nothing was done.
pub(super) fn is_correctable(status: u16) -> bool {
    matches!(status, 307 | 308 | 400..=407 | 409..=499)
}

pub(super) fn read_answer(stored: &[u8]) -> AnswerFacts<'_> {
    let is_correctable = answer::status(stored).is_some_and(is_correctable);
    AnswerFacts { mark: answer::mark(stored), is_correctable }
}
