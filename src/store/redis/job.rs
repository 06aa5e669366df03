//! One operation on its way to Redis and back.

use tokio::{sync::oneshot, time::Instant};

use crate::store::{Op, Pending, Reply, StoreError, Token, pending::Outcome};

pub(super) struct Job {
    pub(super) op: Op,
    /// `None` once the caller has had its answer.
    caller: Option<oneshot::Sender<Outcome>>,
    /// Set by the first driver that takes the job, which reads the clock once for many.
    pub(super) deadline: Option<Instant>,
    history: Option<Box<History>>,
}

/// What earlier tries left behind.
#[derive(Default)]
pub(super) struct History {
    /// Connections on which this acquire went unanswered, and may yet arrive.
    pub(super) doubts: Vec<Token>,
    pub(super) may_have_run: bool,
    /// The next try follows a Cluster `ASK`.
    pub(super) is_asking: bool,
    pub(super) tries: u32,
    pub(super) last_error: Option<StoreError>,
}

impl Job {
    pub(super) fn new(op: Op) -> (Self, Pending) {
        let (caller, result) = oneshot::channel();
        let job = Self { op, caller: Some(caller), deadline: None, history: None };
        (job, Pending::Sent(result))
    }

    pub(super) fn history(&self) -> Option<&History> {
        self.history.as_deref()
    }

    pub(super) fn history_mut(&mut self) -> &mut History {
        self.history.get_or_insert_default()
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.caller.is_some()
    }

    /// Returns whether the caller heard.
    pub(super) fn answer(&mut self, outcome: Outcome) -> bool {
        self.caller.take().is_some_and(|caller| caller.send(outcome).is_ok())
    }

    /// Delivers the reply, and returns what is left to do: undoing a grant that nobody took.
    pub(super) fn complete(mut self, reply: Reply) -> Option<Self> {
        let is_grant = matches!(reply, Reply::Granted { .. });
        if self.answer(Ok(reply)) || !is_grant {
            return None;
        }
        self.history_mut().may_have_run = true;
        self.remainder()
    }

    /// Tells the caller, and returns what must still reach Redis.
    pub(super) fn fail(mut self, error: &StoreError) -> Option<Self> {
        self.answer(Err(error.clone()));
        self.remainder()
    }

    /// The job to try again: this one while its caller waits, and otherwise only its clean-up.
    pub(super) fn retry(self) -> Option<Self> {
        if self.is_awaited() { Some(self) } else { self.remainder() }
    }

    /// Notes that `connection` died with this job unanswered.
    pub(super) fn doubt(&mut self, connection: Token) {
        if matches!(self.op, Op::Acquire(_)) {
            let history = self.history_mut();
            history.may_have_run = true;
            history.doubts.push(connection);
        }
    }

    fn remainder(mut self) -> Option<Self> {
        match &self.op {
            Op::Release(_) => {}
            Op::Acquire(acquire) if self.history().is_some_and(|past| past.may_have_run) => {
                self.op = Op::Release(acquire.undo());
            }
            _ => return None,
        }
        Some(self)
    }

    /// The bytes of the answer that this job carries.
    pub(super) fn payload(&self) -> usize {
        match &self.op {
            Op::Release(release) => release.settle.as_ref().map_or(0, |settle| settle.answer.len()),
            _ => 0,
        }
    }

    /// Whether a failover must not lose what this job writes.
    pub(super) fn wants_replica(&self) -> bool {
        match &self.op {
            Op::Acquire(_) => true,
            Op::Release(release) => release.settle.as_ref().is_some_and(|s| s.keep.is_some()),
            _ => false,
        }
    }
}
