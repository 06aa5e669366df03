//! The life of one submission: claiming it, joining a twin, recording its answer.

mod admit;
mod attempt;
mod inspect;
mod record;
mod reference;

use std::time::Duration;

pub(crate) use self::{
    admit::{Denial, Reason, admit},
    attempt::{Answer, Attempt, Outcome},
    inspect::{forget, inspect},
};
pub use self::{
    inspect::SubmissionState,
    reference::{InvalidReference, Reference},
};
use crate::store::{Digest, Hasher, Name};

/// How submissions are treated, whatever they arrive by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) ttl: Duration,
    /// `None` if a duplicate is refused at once.
    pub(crate) max_wait: Option<Duration>,
    pub(crate) max_waiters: usize,
    /// If the store fails, a submission without a key is guarded within this process.
    pub(crate) survives_outage: bool,
    /// Whether a submission without a key gets its twin's answer.
    pub(crate) replays: bool,
    pub(crate) remember: Duration,
    pub(crate) retention: Duration,
    pub(crate) retry_failed: bool,
}

/// A request, reduced to what the guard compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Submission {
    pub(crate) lock: Name,
    pub(crate) kind: Kind,
}

impl Submission {
    /// Moves it off the lock and the record of any outer guard on the same request. It would be
    /// its own rival, and the outer record would replace its own.
    pub(crate) fn inside(mut self, outer: impl Iterator<Item = Self> + Clone) -> Self {
        let move_off = |name: &mut Name| {
            while outer.clone().any(|outer| outer.uses(*name)) {
                *name = name.beside(Hasher::new("inner").part(name.id).digest());
            }
        };
        move_off(&mut self.lock);
        if let Kind::Compared { record, .. } = &mut self.kind {
            move_off(record);
        }
        self
    }

    fn uses(self, name: Name) -> bool {
        self.lock == name || matches!(self.kind, Kind::Compared { record, .. } if record == name)
    }

    fn fingerprint(&self) -> Option<Digest> {
        match self.kind {
            Kind::Plain => None,
            Kind::Compared { fingerprint, .. } | Kind::Keyed { fingerprint } => Some(fingerprint),
        }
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
