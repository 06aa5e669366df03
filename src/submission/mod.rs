//! The life of one submission: claiming it, joining a twin, recording its answer.

mod admit;
mod attempt;
mod inspect;
mod record;
mod reference;

pub(crate) use self::{
    admit::{Denial, Reason, admit},
    attempt::{Answer, Attempt, Outcome},
    inspect::{forget, inspect},
};
pub use self::{
    inspect::{Forgotten, SubmissionState},
    reference::{InvalidReference, Reference},
};
use crate::{
    lock::LeaseView,
    store::{Digest, Hasher, Name},
};

/// A request, reduced to what the guard compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Submission {
    pub(crate) lock: Name,
    pub(crate) kind: Kind,
}

impl Submission {
    /// Moves it off any lock that an outer guard holds for the same request, or it would be its
    /// own rival.
    pub(crate) fn inside(mut self, outer: &LeaseView) -> Self {
        while outer.covers(self.lock) {
            self.lock = self.lock.beside(Hasher::new("inner").part(self.lock.id).digest());
        }
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Only requests that overlap are duplicates.
    Plain,
    /// `record` holds the latest success of this user on this path.
    Compared { record: Name, fingerprint: Digest },
    /// It has an idempotency key, and its record is named like its lock.
    Keyed { fingerprint: Digest },
}
