use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::Turn;
use crate::{
    lock::{Locker, Miss, WaitsFor},
    store::Name,
};

/// A place behind the front. Dropping it leaves the line.
pub(in crate::lock) struct Place<'a> {
    pub(super) locker: &'a Locker,
    pub(super) lock: Name,
    pub(super) ticket: u64,
    pub(super) called: oneshot::Receiver<Result<Turn, Miss>>,
}

impl Place<'_> {
    pub(in crate::lock) async fn wait(mut self, deadline: Option<Instant>) -> Result<Turn, Miss> {
        if let Some(deadline) = deadline {
            if let Ok(Ok(call)) = timeout_at(deadline, &mut self.called).await {
                return call;
            }
            // Until the store has answered there may be no holder at all, only an outage.
            let lines = &self.locker.lines;
            if lines.shard(self.lock).lines.get(&self.lock).is_some_and(|line| line.is_contended) {
                return Err(Miss::TimedOut);
            }
            self.lose_patience();
        }
        (&mut self.called).await.unwrap_or(Err(Miss::TimedOut))
    }

    fn lose_patience(&self) {
        let mut shard = self.locker.lines.shard(self.lock);
        let Some(line) = shard.lines.get_mut(&self.lock) else { return };
        if let Some(mut waiter) = line.remove(self.ticket).filter(|_| !line.is_contended) {
            waiter.manner.waits_for = WaitsFor::Nobody;
            line.choosy += 1;
            line.waiters.insert(self.ticket, waiter);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(line) = self.locker.lines.shard(self.lock).lines.get_mut(&self.lock) {
            line.remove(self.ticket);
        }
    }
}
