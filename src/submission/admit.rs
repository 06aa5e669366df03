//! Decides whether a submission runs, and if not, what it is told.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    Attempt, Kind, Reference, Submission,
    record::{self, Record, State},
};
use crate::{
    lock::{Claim, Hold, Locker, Manner, Miss, WaitsFor},
    settings::{OnDuplicate, OnStoreError, Policy},
    store::{Acquire, Digest, Hasher, Name, Probe, StoreError, Token},
};

#[derive(Debug)]
pub(crate) struct Denial {
    pub(crate) reason: Reason,
    pub(crate) reference: Reference,
}

#[derive(Debug)]
pub(crate) enum Reason {
    InFlight,
    AlreadySubmitted,
    /// The first's answer, as it was stored.
    Replay(Bytes),
    OutcomeUnknown,
    UnreadableRecord,
    PayloadMismatch,
    TooManyWaiters,
    Store(StoreError),
}

pub(crate) async fn admit(
    locker: &Arc<Locker>,
    policy: &Policy,
    submission: &Submission,
) -> Result<Attempt, Denial> {
    let deadline = policy.may_wait().then(|| Instant::now() + policy.max_wait);
    let admission = Admission { locker, policy, submission, deadline };
    let mut claim = match &submission.kind {
        Kind::Plain => admission.claim(submission.lock, WaitsFor::Anyone, None),
        Kind::Keyed { fingerprint } => admission.keyed(fingerprint),
        Kind::Compared { record, fingerprint } if policy.on_duplicate == OnDuplicate::Replay => {
            return Box::pin(admission.replayed(*record, fingerprint)).await;
        }
        Kind::Compared { record, fingerprint } => admission.compared(*record, fingerprint),
    };
    let undone = match locker.acquire(&mut claim).await {
        Ok(hold) => match unreadable_record(&hold) {
            None => return Ok(Attempt::new(policy, submission, hold, None)),
            Some(unreadable) => Box::pin(admission.undo_and_deny(hold, unreadable)),
        },
        Err(miss) => return Err(admission.deny(miss)),
    };
    Err(undone.await)
}

/// A record that seemed to be another submission's may be this one's, if it cannot be read.
fn unreadable_record(hold: &Hold) -> Option<Miss> {
    hold.record().filter(|bytes| record::decode(bytes).is_none()).cloned().map(Miss::Found)
}

struct Admission<'a> {
    locker: &'a Arc<Locker>,
    policy: &'a Policy,
    submission: &'a Submission,
    deadline: Option<Instant>,
}

impl Admission<'_> {
    fn claim(&self, lock: Name, waits_for: WaitsFor, fingerprint: Option<&Digest>) -> Claim {
        let note = fingerprint.map_or(Bytes::new(), |digest| Bytes::copy_from_slice(digest));
        Claim {
            acquire: Acquire { note, ..Acquire::new(lock, Token::unique(), self.policy.ttl) },
            manner: Manner {
                waits_for: if self.policy.may_wait() { waits_for } else { WaitsFor::Nobody },
                survives_outage: self.policy.on_store_error == OnStoreError::Pass,
            },
            deadline: self.deadline,
            max_waiters: self.policy.max_waiters,
        }
    }

    fn keyed(&self, fingerprint: &Digest) -> Claim {
        let record = self.submission.lock;
        let mut claim = self.claim(record, WaitsFor::Twin, Some(fingerprint));
        claim.manner.survives_outage = false;
        claim.acquire.probe = Some(Box::new(if self.policy.retry_failed {
            Probe::Match { record, prefix: Bytes::new(), behind: None }
        } else {
            let marker = record::started(fingerprint, claim.acquire.token);
            Probe::Mark { record, marker, keep: self.policy.retention }
        }));
        claim
    }

    fn compared(&self, record: Name, fingerprint: &Digest) -> Claim {
        let mut claim = self.claim(self.submission.lock, WaitsFor::Anyone, Some(fingerprint));
        claim.acquire.probe = self.remembered(record, fingerprint, None);
        claim
    }

    fn remembered(
        &self,
        record: Name,
        fingerprint: &Digest,
        behind: Option<Name>,
    ) -> Option<Box<Probe>> {
        let probe =
            || Box::new(Probe::Match { record, prefix: record::prefix(fingerprint), behind });
        (!self.policy.remember.is_zero()).then(probe)
    }

    /// Takes two locks. Identical submissions meet at the first, where all but one wait for an
    /// answer. That one then queues with different submissions for the second.
    async fn replayed(&self, record: Name, fingerprint: &Digest) -> Result<Attempt, Denial> {
        let lock = self.submission.lock;
        let twins = lock.beside(Hasher::new("twins").part(lock.id).part(fingerprint).digest());
        let mut claim = self.claim(twins, WaitsFor::Twin, Some(fingerprint));
        // While another submission runs, the latest success is about to change.
        claim.acquire.probe = self.remembered(record, fingerprint, Some(lock));
        claim.acquire.share = Some(self.policy.max_wait + Duration::from_secs(1));
        let first = self.locker.acquire(&mut claim).await.map_err(|miss| self.deny(miss))?;

        let miss = match self.locker.acquire(&mut self.compared(record, fingerprint)).await {
            Ok(second) => match unreadable_record(&second) {
                None => return Ok(Attempt::new(self.policy, self.submission, first, Some(second))),
                Some(miss) => miss,
            },
            // The release is queued as `first` drops. Waiting for it would double the timeout.
            Err(miss @ Miss::Store(_)) => return Err(self.deny(miss)),
            Err(miss) => miss,
        };
        Err(self.undo_and_deny(first, miss).await)
    }

    async fn undo_and_deny(&self, hold: Hold, miss: Miss) -> Denial {
        let _ = hold.release().await;
        self.deny(miss)
    }

    fn deny(&self, miss: Miss) -> Denial {
        let Submission { lock, kind } = *self.submission;
        let fingerprint = match kind {
            Kind::Plain => None,
            Kind::Compared { fingerprint, .. } | Kind::Keyed { fingerprint } => Some(fingerprint),
        };
        let is_keyed = matches!(kind, Kind::Keyed { .. });
        let name = match (&miss, kind) {
            (Miss::Found(_), Kind::Compared { record, .. }) => record,
            _ => lock,
        };
        let reason = match miss {
            Miss::Busy(note) if is_keyed && note[..].try_into().ok() != fingerprint => {
                Reason::PayloadMismatch
            }
            Miss::Busy(_) | Miss::TimedOut => Reason::InFlight,
            Miss::TooManyWaiters => Reason::TooManyWaiters,
            Miss::Vanished => Reason::OutcomeUnknown,
            Miss::Store(error) => Reason::Store(error),
            Miss::Found(bytes) => match record::decode(&bytes) {
                None => Reason::UnreadableRecord,
                Some(record) if Some(record.fingerprint) != fingerprint => Reason::PayloadMismatch,
                Some(Record { state: State::Started, .. }) => Reason::OutcomeUnknown,
                Some(Record { state: State::Answered(answer), .. })
                    if is_keyed || self.policy.on_duplicate == OnDuplicate::Replay =>
                {
                    Reason::Replay(answer)
                }
                Some(_) => Reason::AlreadySubmitted,
            },
        };
        Denial { reason, reference: Reference(name) }
    }
}
