use std::{fmt::Display, sync::Arc};

use crate::settings::SettingError;

/// The store could not do what was asked. The message never holds a password or an identity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    kind: StoreErrorKind,
    message: Arc<str>,
}

/// Why the store failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// No connection could be made.
    Unreachable,
    /// No answer came in time.
    Timeout,
    /// Too many operations are already queued in this process.
    Overloaded,
    /// No replica confirmed the write.
    Unconfirmed,
    /// The server answered with an error, or the memory store is full.
    Rejected,
    /// One of the store's settings cannot be used.
    Settings,
}

impl StoreError {
    pub(crate) fn new(kind: StoreErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// For a caller whose operation was dropped unanswered.
    pub(crate) fn stopped() -> Self {
        Self::new(StoreErrorKind::Unreachable, "the store has stopped")
    }

    /// Why the store failed.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }
}

impl From<SettingError> for StoreError {
    fn from(error: SettingError) -> Self {
        Self::new(StoreErrorKind::Settings, error)
    }
}
