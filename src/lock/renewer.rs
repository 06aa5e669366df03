//! The one task that renews all of an instance's leases.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use tokio::{
    runtime::Handle,
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{Locker, line::Lines, tenure::Tenure};
use crate::store::{Op, Reply};

const NEVER: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Renewer(Arc<Schedule>);

#[derive(Debug)]
struct Schedule {
    epoch: Instant,
    /// Nanoseconds from `epoch` to the next pass. Most new leases fall due later, and only read it.
    next_pass: AtomicU64,
    changed: Notify,
    is_running: AtomicBool,
}

impl Schedule {
    /// Returns whether that brought the next pass forward.
    fn pass_by(&self, time: Instant) -> bool {
        let nanos = u64::try_from((time - self.epoch).as_nanos()).unwrap_or(NEVER - 1);
        nanos < self.next_pass.load(SeqCst) && nanos < self.next_pass.fetch_min(nanos, SeqCst)
    }
}

impl Renewer {
    pub(super) fn new() -> Self {
        let (next_pass, is_running) = (AtomicU64::new(NEVER), AtomicBool::new(false));
        Self(Arc::new(Schedule {
            epoch: Instant::now(),
            next_pass,
            changed: Notify::new(),
            is_running,
        }))
    }

    /// Starts the task unless it runs already. A layer can be built outside a runtime.
    pub(super) fn start(locker: &Arc<Locker>) {
        let schedule = &locker.renewer.0;
        if let Ok(runtime) = Handle::try_current()
            && !schedule.is_running.swap(true, SeqCst)
        {
            runtime.spawn(
                Task { locker: Arc::downgrade(locker), schedule: Arc::clone(schedule) }.run(),
            );
        }
    }

    /// Makes sure of a pass by `time`, for a tenure that is already in its line.
    pub(super) fn expect(locker: &Arc<Locker>, time: Instant) {
        if locker.renewer.0.pass_by(time) {
            Self::start(locker);
            locker.renewer.0.changed.notify_one();
        }
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.0.changed.notify_one();
    }
}

struct Task {
    locker: Weak<Locker>,
    schedule: Arc<Schedule>,
}

impl Task {
    async fn run(self) {
        let schedule = &self.schedule;
        let mut renewals = FuturesUnordered::new();
        while self.locker.strong_count() > 0 {
            let next_pass = Some(schedule.next_pass.load(SeqCst)).filter(|nanos| *nanos != NEVER);
            let next_pass =
                next_pass.map(|nanos| sleep_until(schedule.epoch + Duration::from_nanos(nanos)));
            tokio::select! {
                Some(()) = OptionFuture::from(next_pass) => self.pass(|renewal| renewals.push(renewal)),
                Some(()) = renewals.next() => {}
                () = schedule.changed.notified() => {}
            }
        }
    }

    /// Submits every renewal that is due. The store batches them, and a slow shard delays no other.
    fn pass(&self, mut track: impl FnMut(futures_util::future::BoxFuture<'static, ()>)) {
        let Some(locker) = self.locker.upgrade() else { return };
        self.schedule.next_pass.store(NEVER, SeqCst);
        let (now, mut due) = (Instant::now(), Vec::new());
        locker.lines.for_each_tenure(|tenure| match tenure.begin_renewal(now) {
            Ok(()) => due.push(Arc::clone(tenure)),
            Err(later) => drop(later.map(|later| self.schedule.pass_by(later))),
        });
        for tenure in due {
            let Tenure { lock, token, ttl, .. } = *tenure;
            let (reply, locker) =
                (locker.store.submit(Op::Renew { lock, token, ttl }), Arc::clone(&locker));
            track(Box::pin(async move {
                let next = match reply.await {
                    Ok(Reply::Done) => tenure.renewed(now),
                    Ok(_) => return displace(&locker, &tenure),
                    Err(_) => tenure.renewal_failed(),
                };
                next.into_iter().for_each(|next| Renewer::expect(&locker, next));
            }));
        }
    }
}

impl Drop for Task {
    /// The runtime has ended, or the locker has. The next lease starts another task.
    fn drop(&mut self) {
        self.schedule.is_running.store(false, SeqCst);
        self.schedule.next_pass.store(NEVER, SeqCst);
    }
}

/// Acts on the news that the store no longer has this tenure's lock.
pub(super) fn displace(locker: &Arc<Locker>, tenure: &Tenure) {
    // The guard keeps its line shut, since a rival here is still a duplicate. A fenced lock moves
    // on, or a forced release would not free it for this process.
    if tenure.displace() && tenure.fence != 0 {
        Lines::pass_on(locker, tenure.lock, tenure.ticket);
    }
}
