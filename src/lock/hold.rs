//! A lock in hand. However it ends, the release goes out and the next in line is called.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::{LeaseView, Miss, Released, line::Turn, renewer::Renewer, tenure::Tenure};
use crate::store::{Acquire, Op, Pending, Release, Reply, Settle, StoreError};

#[derive(Debug)]
pub(crate) struct Hold {
    turn: Turn,
    /// `Err` if the store failed and the lock holds in this process alone.
    tenure: Result<Arc<Tenure>, StoreError>,
    /// Until told otherwise it undoes the acquire. Taken when it is submitted.
    release: Option<Release>,
    /// The answer for those in line, given as this is dropped.
    shared: Option<Box<Bytes>>,
    record: Option<Box<Bytes>>,
}

impl Hold {
    pub(super) fn granted(
        turn: Turn,
        acquire: &Acquire,
        asked_at: Instant,
        fence: u64,
        record: Option<Bytes>,
    ) -> Self {
        let tenure = Arc::new(Tenure::new(acquire, asked_at, fence, turn.ticket));
        turn.hold(acquire.note.clone(), Some(Arc::clone(&tenure)));
        Renewer::expect(&turn.locker, Tenure::renewal_due(asked_at, acquire.ttl));
        Self {
            turn,
            tenure: Ok(tenure),
            release: Some(acquire.undo()),
            shared: None,
            record: record.map(Box::new),
        }
    }

    pub(super) fn local(turn: Turn, acquire: &Acquire, outage: StoreError) -> Self {
        turn.hold(acquire.note.clone(), None);
        Self {
            turn,
            tenure: Err(outage),
            release: Some(acquire.undo()),
            shared: None,
            record: None,
        }
    }

    /// A record that the acquire looked at and passed over.
    pub(crate) fn record(&self) -> Option<&Bytes> {
        self.record.as_deref()
    }

    /// Why the lock holds in this process alone, if it does.
    pub(crate) fn outage(&self) -> Option<&StoreError> {
        self.tenure.as_ref().err()
    }

    pub(super) fn tenure(&self) -> Option<&Arc<Tenure>> {
        self.tenure.as_ref().ok()
    }

    pub(crate) fn add_to(&self, view: &mut LeaseView) {
        view.tenures.extend(self.tenure().cloned());
    }

    /// What the release will do to records.
    pub(crate) fn settle(&self) -> Option<&Settle> {
        self.release.as_ref()?.settle.as_deref()
    }

    pub(crate) fn settle_with(&mut self, settle: Option<Settle>) {
        if let Some(release) = &mut self.release {
            release.settle = settle.map(Box::new);
        }
    }

    /// Sends the release at once. The future gives the store's acknowledgement.
    pub(crate) fn release(mut self) -> impl Future<Output = Result<Released, StoreError>> + use<> {
        let sent = self.send_release();
        let tenure = self.tenure().cloned();
        // An answer may leave only after the store has it, so its line waits. Otherwise the next in
        // line goes now, and its acquire travels right behind this release.
        let waiting_line = self.shared.is_some().then(|| Box::new(self));
        async move {
            let _waiting_line = waiting_line;
            let (Some((pending, was_lost)), Some(tenure)) = (sent, tenure) else {
                return Ok(Released::Held);
            };
            match pending.await {
                Ok(Reply::Done) | Err(_) if was_lost => Ok(Released::Lost),
                Ok(Reply::Done) => Ok(Released::Held),
                Ok(_) => {
                    tenure.ended_too_late();
                    Ok(Released::Lost)
                }
                Err(error) => Err(error),
            }
        }
    }

    /// Also returns whether the lease was lost by then.
    fn send_release(&mut self) -> Option<(Pending, bool)> {
        let release = self.release.take()?;
        let shares = |settle: &&Settle| settle.share.is_some() && !settle.answer.is_empty();
        self.shared =
            release.settle.as_deref().filter(shares).map(|settle| Box::new(settle.answer.clone()));
        let was_lost = self.tenure()?.end();
        Some((self.turn.locker.store.submit(Op::Release(release)), was_lost))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.send_release();
        if let Some(answer) = self.shared.take() {
            self.turn.share_ending(&Miss::Found(*answer));
        }
    }
}
