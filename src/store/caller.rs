use std::mem;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::StoreError;

/// Whoever is to hear an operation's result.
#[derive(Default)]
pub(crate) enum Caller<T> {
    /// Nobody listens, or they have heard already.
    #[default]
    Nobody,
    Channel(oneshot::Sender<Result<T, StoreError>>),
    /// It may run on any thread, and may submit other operations.
    Callback(Box<dyn FnOnce(Result<T, StoreError>) + Send>),
}

impl<T> Caller<T> {
    pub(crate) fn channel() -> (Self, impl Future<Output = Result<T, StoreError>>) {
        let (sender, result) = oneshot::channel();
        (
            Self::Channel(sender),
            result.map(|result| result.unwrap_or_else(|_| Err(StoreError::stopped()))),
        )
    }

    pub(super) fn is_waiting(&self) -> bool {
        !matches!(self, Self::Nobody)
    }

    /// Only the first answer is heard.
    pub(crate) fn answer(&mut self, result: Result<T, StoreError>) {
        match mem::take(self) {
            Self::Nobody => {}
            Self::Channel(sender) => drop(sender.send(result)),
            Self::Callback(callback) => callback(result),
        }
    }
}
