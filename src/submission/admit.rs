//! Decides whether a submission runs, and if not, what it is told.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Attempt, Kind, Options, Reference, Submission,
    record::{self, Record, State},
};
use crate::{
    lock::{LockGuard, LockRequest, Locker, NotAcquired, Patience, WaitPolicy},
    store::{Acquire, Digest, Excerpt, Hasher, Name, Probe, StoreError},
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

/// `cancel` ends a wait for a rival early.
pub(crate) async fn admit(
    locker: &Arc<Locker>,
    options: &Options,
    submission: &Submission,
    cancel: Option<CancellationToken>,
) -> Result<Attempt, Denial> {
    let deadline = options.max_wait.map(|max_wait| Instant::now() + max_wait);
    let claim = Claim { locker, options, submission, patience: Patience { deadline, cancel } };
    let guard = match &submission.kind {
        Kind::Plain => claim.take(claim.request(submission.lock, WaitPolicy::ForAnyone)).await,
        Kind::Keyed { .. } => claim.take(claim.keyed()).await,
        Kind::Compared { record, fingerprint } if options.replays => {
            claim.take_both(*record, fingerprint).await
        }
        Kind::Compared { record, .. } => claim.take(claim.compared(*record)).await,
    };
    guard.map(|guard| Attempt::new(options, submission, guard)).map_err(|why| claim.deny(why))
}

struct Claim<'a> {
    locker: &'a Arc<Locker>,
    options: &'a Options,
    submission: &'a Submission,
    patience: Patience,
}

impl Claim<'_> {
    fn request(&self, lock: Name, wait: WaitPolicy) -> LockRequest {
        let note =
            self.submission.fingerprint().map_or(Bytes::new(), |it| Bytes::copy_from_slice(&it));
        LockRequest {
            acquire: Acquire { note, ..Acquire::new(lock, self.options.ttl) },
            wait: if self.options.max_wait.is_some() { wait } else { WaitPolicy::Never },
            patience: self.patience.clone(),
            max_waiters: self.options.max_waiters,
            survives_outage: self.options.survives_outage,
        }
    }

    fn keyed(&self) -> LockRequest {
        let record = self.submission.lock;
        let mut request =
            LockRequest { survives_outage: false, ..self.request(record, WaitPolicy::ForTwin) };
        let fingerprint = self.submission.fingerprint().filter(|_| !self.options.retry_failed);
        let marker = fingerprint
            .map(|it| (record::started(&it, request.acquire.token), self.options.retention));
        request.acquire.probe =
            Some(Box::new(Probe { record, prefix: Bytes::new(), behind: None, marker }));
        request
    }

    fn compared(&self, record: Name) -> LockRequest {
        let mut request = self.request(self.submission.lock, WaitPolicy::ForAnyone);
        request.acquire.probe = self.remembered(record, None);
        request
    }

    fn remembered(&self, record: Name, behind: Option<Name>) -> Option<Box<Probe>> {
        let fingerprint =
            self.submission.fingerprint().filter(|_| !self.options.remember.is_zero())?;
        Some(Box::new(Probe { record, prefix: record::prefix(&fingerprint), behind, marker: None }))
    }

    async fn take(&self, request: LockRequest) -> Result<LockGuard, NotAcquired> {
        let mut guard = self.locker.acquire(request).await?;
        // A record that seemed to be another submission's may be this one's, if it cannot be read.
        let unreadable = match guard.passed_over.take() {
            Some(Excerpt::Whole(bytes)) if record::decode(&bytes).is_none() => bytes,
            Some(Excerpt::Start(bytes)) if !record::is_of_this_version(&bytes) => bytes,
            _ => return Ok(guard),
        };
        let _ = guard.release().await;
        Err(NotAcquired::Found(unreadable))
    }

    /// Identical submissions meet at the twins' lock, where all but one wait for an answer. That
    /// one then queues with different submissions for the rivals' lock.
    async fn take_both(
        &self,
        record: Name,
        fingerprint: &Digest,
    ) -> Result<LockGuard, NotAcquired> {
        let rivals = self.submission.lock;
        let twins = rivals.beside(Hasher::new("twins").part(rivals.id).part(fingerprint).digest());
        let mut request = self.request(twins, WaitPolicy::ForTwin);
        // While another submission runs, the latest success is about to change.
        request.acquire.probe = self.remembered(record, Some(rivals));
        request.acquire.share =
            Some(self.options.max_wait.unwrap_or_default() + Duration::from_secs(1));
        let twins = self.locker.acquire(request).await?;

        match self.take(self.compared(record)).await {
            Ok(rivals) => Ok(twins.with_second(rivals)),
            // The release is queued as the guard drops. Waiting for it would double the timeout.
            Err(why @ NotAcquired::Store(_)) => Err(why),
            Err(why) => {
                let _ = twins.release().await;
                Err(why)
            }
        }
    }

    fn deny(&self, why: NotAcquired) -> Denial {
        let (Submission { lock, kind }, fingerprint) =
            (*self.submission, self.submission.fingerprint());
        let is_keyed = matches!(kind, Kind::Keyed { .. });
        let name = match (&why, kind) {
            (NotAcquired::Found(_), Kind::Compared { record, .. }) => record,
            _ => lock,
        };
        let reason = match why {
            NotAcquired::Busy(note) if is_keyed && note[..].try_into().ok() != fingerprint => {
                Reason::PayloadMismatch
            }
            NotAcquired::Busy(_) | NotAcquired::TimedOut => Reason::InFlight,
            NotAcquired::TooManyWaiters => Reason::TooManyWaiters,
            NotAcquired::Vanished => Reason::OutcomeUnknown,
            NotAcquired::Store(error) => Reason::Store(error),
            NotAcquired::Found(bytes) => match record::decode(&bytes) {
                None => Reason::UnreadableRecord,
                Some(record) if Some(record.fingerprint) != fingerprint => Reason::PayloadMismatch,
                Some(Record { state: State::Started, .. }) => Reason::OutcomeUnknown,
                Some(Record { state: State::Answered(answer), .. })
                    if is_keyed || self.options.replays =>
                {
                    Reason::Replay(answer)
                }
                Some(_) => Reason::AlreadySubmitted,
            },
        };
        Denial { reason, reference: Reference(name) }
    }
}
