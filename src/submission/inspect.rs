//! Looking up and forgetting a submission, for operators.

use std::time::Duration;

use super::{
    Reference,
    record::{self, State},
};
use crate::store::{Backend, Key, Op, Reply, StoreError};

/// What the store knows of a submission. `expires_in` is how long that will remain so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubmissionState {
    /// There is no lock and no record: it would run.
    Absent,
    /// Its lock is held.
    InFlight {
        /// Time until the lock expires, unless it is renewed.
        expires_in: Duration,
    },
    /// Its handler started, and no answer was recorded.
    OutcomeUnknown {
        /// Time until the record expires.
        expires_in: Duration,
    },
    /// Its handler ended.
    Finished {
        /// The status of its answer, if that is kept for replay.
        status: Option<u16>,
        /// Time until the record expires.
        expires_in: Duration,
    },
    /// Its record is damaged, or of a version that this release cannot read.
    Unreadable {
        /// Time until the record expires.
        expires_in: Duration,
    },
}

/// What came of forgetting a submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forgotten {
    /// Its record is gone, so it can run again.
    Removed,
    /// There was no record.
    Absent,
    /// It is running now, and was left alone.
    InFlight,
}

/// `status_of` reads a stored answer, whose bytes are opaque here.
pub(crate) async fn inspect(
    store: &dyn Backend,
    Reference(name): Reference,
    status_of: fn(&[u8]) -> Option<u16>,
) -> Result<SubmissionState, StoreError> {
    let seen = store.submit(Op::Peek { lock: name, record: Key::Record(name) }).await?.into_seen();
    Ok(match (seen.holder, seen.record) {
        (Some((_, expires_in)), _) => SubmissionState::InFlight { expires_in },
        (None, None) => SubmissionState::Absent,
        (None, Some((bytes, expires_in))) => {
            match record::decode(&bytes).map(|record| record.state) {
                None => SubmissionState::Unreadable { expires_in },
                Some(State::Started) => SubmissionState::OutcomeUnknown { expires_in },
                Some(State::Finished) => SubmissionState::Finished { status: None, expires_in },
                Some(State::Answered(answer)) => {
                    SubmissionState::Finished { status: status_of(&answer), expires_in }
                }
            }
        }
    })
}

pub(crate) async fn forget(
    store: &dyn Backend,
    Reference(name): Reference,
) -> Result<Forgotten, StoreError> {
    Ok(match store.submit(Op::Forget { name }).await? {
        Reply::Done => Forgotten::Removed,
        Reply::Busy(_) => Forgotten::InFlight,
        _ => Forgotten::Absent,
    })
}
