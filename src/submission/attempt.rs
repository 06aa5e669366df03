//! A submission that has its lock, from before its handler starts until its outcome is stored.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, join};

use super::{Kind, Submission, record};
use crate::{
    lock::{Hold, LeaseView, Released},
    settings::Policy,
    store::{Digest, Settle, StoreError, Token},
};

/// How a handler ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Success,
    /// An error that may have followed some of the work.
    Failure,
    /// An error that comes before any work.
    NotProcessed,
    /// The handler asked for nothing to be kept.
    Retryable,
    /// There is no answer: a panic or a service error.
    Unknown,
}

/// An answer to keep. `charge` is dropped with the last copy of it in this process.
pub(crate) struct Answer<C> {
    pub(crate) head: Vec<u8>,
    pub(crate) body: Bytes,
    pub(crate) charge: C,
}

struct Charged<C>(Vec<u8>, C);

impl<C> AsRef<[u8]> for Charged<C> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Dropped before [`Self::start`], it leaves no trace. Dropped after, its outcome is unknown.
#[derive(Debug)]
pub(crate) struct Attempt {
    hold: Hold,
    recording: Option<Box<Recording>>,
}

#[derive(Debug)]
struct Recording {
    /// With `replay`, the lock that rivals share; the attempt's own is then its twins'.
    rivals: Option<Hold>,
    /// The release that leaves no trace, from which the others are made.
    undo: Settle,
    fingerprint: Digest,
    is_keyed: bool,
    keep_success: Option<Duration>,
    keep_failure: Option<Duration>,
}

impl Recording {
    fn keep(&self, outcome: Outcome) -> Option<Duration> {
        match outcome {
            Outcome::Success => self.keep_success,
            Outcome::Failure => self.keep_failure,
            Outcome::NotProcessed | Outcome::Retryable | Outcome::Unknown => None,
        }
    }
}

impl Attempt {
    pub(super) fn new(
        policy: &Policy,
        submission: &Submission,
        hold: Hold,
        rivals: Option<Hold>,
    ) -> Self {
        let (fingerprint, keep_success, is_keyed) = match submission.kind {
            Kind::Plain => return Self { hold, recording: None },
            Kind::Compared { fingerprint, .. } => (fingerprint, policy.remember, false),
            Kind::Keyed { fingerprint } => (fingerprint, policy.retention, true),
        };
        let keep_success = Some(keep_success).filter(|keep| !keep.is_zero());
        let keep_failure = keep_success.filter(|_| is_keyed && !policy.retry_failed);
        let recording = hold.settle().cloned().map(|undo| {
            Box::new(Recording { rivals, undo, fingerprint, is_keyed, keep_success, keep_failure })
        });
        Self { hold, recording }
    }

    fn holds(&self) -> impl Iterator<Item = &Hold> {
        let rivals = self.recording.as_ref().and_then(|recording| recording.rivals.as_ref());
        [&self.hold].into_iter().chain(rivals)
    }

    /// Why the attempt is guarded in this process alone, if it is.
    pub(crate) fn outage(&self) -> Option<&StoreError> {
        self.holds().find_map(Hold::outage)
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.recording.as_ref().is_some_and(|recording| recording.is_keyed)
    }

    pub(crate) fn may_want_answer(&self) -> bool {
        self.wants_answer(Outcome::Success)
    }

    /// Whether anyone could be given the answer that goes with `outcome`.
    pub(crate) fn wants_answer(&self, outcome: Outcome) -> bool {
        self.recording.as_ref().is_some_and(|recording| match recording.is_keyed {
            true => recording.keep(outcome).is_some(),
            false => recording.undo.share.is_some() && outcome != Outcome::Retryable,
        })
    }

    /// Call this just before the handler. It adds the attempt's locks to the handler's `view`.
    pub(crate) fn start(&mut self, view: &mut LeaseView) {
        self.holds().for_each(|hold| hold.add_to(view));
        if let Some(recording) = &self.recording {
            // From here on a key's marker stays, and twins hear that the outcome is unknown.
            self.hold.settle_with(recording.undo.share.map(|_| Settle {
                answer: record::started(&recording.fingerprint, Token::unique()),
                ..recording.undo.clone()
            }));
        }
    }

    /// Gives up before the handler has started.
    pub(crate) async fn abandon(self) -> Result<Released, StoreError> {
        self.finish::<()>(Outcome::Retryable, None).await
    }

    /// Stores the outcome and releases the lock, in one step.
    pub(crate) fn finish<C: Send + 'static>(
        self,
        outcome: Outcome,
        answer: Option<Answer<C>>,
    ) -> impl Future<Output = Result<Released, StoreError>> + use<C> {
        let Self { mut hold, recording } = self;
        let Some(recording) = recording else { return Either::Left(hold.release()) };
        let keep = recording.keep(outcome);
        let Recording { rivals, undo, fingerprint, .. } = *recording;
        if outcome != Outcome::Unknown {
            let answer = match answer {
                Some(Answer { head, body, charge }) => {
                    Bytes::from_owner(Charged(record::answered(&fingerprint, &head, &body), charge))
                }
                None if outcome == Outcome::Retryable || keep.or(undo.share).is_none() => {
                    Bytes::new()
                }
                None => record::finished(&fingerprint),
            };
            hold.settle_with(Some(Settle { answer, keep, ..undo }));
        }
        // The record goes first, so the next rival sees it.
        let own = hold.release();
        let Some(rivals) = rivals.map(Hold::release) else { return Either::Left(own) };
        Either::Right(Box::pin(async move {
            match join(own, rivals).await {
                (Ok(Released::Held), other) | (other, _) => other,
            }
        }))
    }
}
