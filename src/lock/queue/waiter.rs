use tokio::sync::oneshot;

use super::{Entry, Head, Queue};
use crate::{
    lock::{Locker, NotAcquired, Patience, WaitPolicy},
    store::Name,
};

/// A place behind the head. Dropping it leaves the queue.
pub(in crate::lock) struct Waiter<'a> {
    pub(super) locker: &'a Locker,
    pub(super) lock: Name,
    pub(super) ticket: u64,
    pub(super) called: oneshot::Receiver<Result<Head, NotAcquired>>,
}

impl Waiter<'_> {
    pub(in crate::lock) async fn wait(mut self, patience: &Patience) -> Result<Head, NotAcquired> {
        let call = match patience.allow(&mut self.called).await {
            Ok(call) => call,
            Err(_) => {
                self.wait_for_the_store_alone();
                (&mut self.called).await
            }
        };
        call.unwrap_or(Err(NotAcquired::TimedOut))
    }

    /// Until the store has answered the head there may be no holder at all, only an outage.
    /// Once there is one, this drops the call.
    fn wait_for_the_store_alone(&self) {
        let mut shard = self.locker.queues.shard(self.lock);
        let Some(queue) = shard.queues.get_mut(&self.lock) else { return };
        // A brief waiter knows that much only while the holder is in this process.
        let has_met_holder = |queue: &Queue, entry: &Entry| match entry.is_brief {
            true => queue.holder.is_some(),
            false => queue.is_contended,
        };
        if let Some(mut entry) = queue.remove(self.ticket).filter(|it| !has_met_holder(queue, it)) {
            entry.wait = WaitPolicy::Never;
            queue.insert(self.ticket, entry);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some(queue) = self.locker.queues.shard(self.lock).queues.get_mut(&self.lock) {
            queue.remove(self.ticket);
        }
    }
}
