use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use super::{Reply, StoreError, StoreErrorKind};

pub(super) type Outcome = Result<Reply, StoreError>;

/// The result of a submitted operation. It resolves within the store's timeout.
#[derive(Debug)]
pub(crate) enum Pending {
    Ready(Option<Outcome>),
    Sent(oneshot::Receiver<Outcome>),
}

impl Pending {
    pub(super) fn ready(outcome: Outcome) -> Self {
        Self::Ready(Some(outcome))
    }
}

impl Future for Pending {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let outcome = match self.get_mut() {
            Self::Ready(outcome) => outcome.take(),
            Self::Sent(receiver) => std::task::ready!(Pin::new(receiver).poll(cx)).ok(),
        };
        Poll::Ready(outcome.unwrap_or_else(|| {
            let message = "the tokio runtime that ran this operation has shut down";
            Err(StoreError::new(StoreErrorKind::Unreachable, message))
        }))
    }
}
