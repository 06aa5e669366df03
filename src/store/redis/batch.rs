//! One round trip: the jobs that had gathered, as one pipeline.

use std::time::Duration;

use redis::{FromRedisValue, Pipeline, Value};
use tokio::time::Instant;

use super::{
    call::{Call, Shape, load_scripts},
    job::Job,
    node::Server,
    replicas::Role,
    verdict::{Replies, Trouble, Verdict, error_text},
};
use crate::store::{Op, Reply, StoreError, StoreErrorKind, Token};

/// Commands that ride along with the jobs.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    pub(super) load_scripts: bool,
    pub(super) ask_role: bool,
    /// How long to wait for a replica, if one must confirm.
    pub(super) confirm: Option<Duration>,
}

pub(super) struct Batch {
    pub(super) jobs: Vec<Job>,
    pub(super) sent_at: Instant,
    calls: Vec<Call>,
    /// Replies ahead of the first call's.
    preamble: usize,
    extras: Extras,
}

impl Batch {
    pub(super) fn new(
        mut jobs: Vec<Job>,
        mut extras: Extras,
        server: &Server,
        connection: Token,
    ) -> (Self, Pipeline) {
        let shape = |job: &Job| Shape::of(job, server.cluster.is_some());
        jobs.sort_by_cached_key(shape);

        let mut pipeline = Pipeline::with_capacity(4);
        pipeline.ignore_errors();
        if extras.load_scripts {
            load_scripts(&mut pipeline);
        }
        let preamble = pipeline.len();
        let (mut calls, mut rest) = (Vec::new(), &jobs[..]);
        while let Some(first) = rest.first().map(shape) {
            let (alike, others) = rest.split_at(rest.partition_point(|job| shape(job) == first));
            calls.push(Call::write(&mut pipeline, first, alike, &server.context.keys, connection));
            rest = others;
        }
        extras.confirm = extras.confirm.filter(|_| jobs.iter().any(Job::wants_replica));
        if let Some(patience) = extras.confirm {
            pipeline.cmd("WAIT").arg(1).arg(patience.as_millis().max(1) as u64);
        }
        if extras.ask_role {
            pipeline.cmd("INFO").arg("replication");
        }
        (Self { jobs, sent_at: Instant::now(), calls, preamble, extras }, pipeline)
    }

    /// Hands each job to `settle` with its verdict.
    pub(super) fn land(
        self,
        mut values: Vec<Value>,
        server: &Server,
        mut settle: impl FnMut(Job, Verdict),
    ) {
        let info = self.extras.ask_role.then(|| values.pop()).flatten();
        let role = info.map(|info| server.replicas.observe(String::from_redis_value(info).ok()));
        let confirmation = self.extras.confirm.map(|_| read_confirmation(values.pop()));
        let load_error = values.iter().take(self.preamble).find_map(error_text);
        let must_confirm = server.replicas.must_confirm();
        if let Some(Err(_)) = confirmation {
            server.suspect();
        }

        let (mut jobs, mut values) =
            (self.jobs.into_iter(), values.into_iter().skip(self.preamble));
        for call in &self.calls {
            let mut replies = Replies::take(call, &mut values);
            for mut job in jobs.by_ref().take(call.jobs) {
                let verdict = replies.next(&job);
                let is_grant = matches!(verdict, Verdict::Reply(Reply::Granted { .. }));
                let is_record = matches!(job.op, Op::Release(_)) && job.wants_replica();
                let verdict = match (verdict, &confirmation, &load_error) {
                    _ if role == Some(Role::Replica) => Verdict::trouble(
                        Trouble::NotPrimary,
                        "this Redis is a replica, not a primary",
                    ),
                    (Verdict::Trouble(Trouble::ScriptsFlushed, _), _, Some(error)) => {
                        Verdict::from_error(error)
                    }
                    (Verdict::Reply(_), Some(Err(error)), _) if is_grant || is_record => {
                        Verdict::Trouble(Trouble::Permanent, error.clone())
                    }
                    (_, None, _) if is_grant && must_confirm => {
                        Verdict::trouble(Trouble::Brief, "a replica has yet to confirm the lock")
                    }
                    (verdict, ..) => verdict,
                };
                if let Verdict::Trouble(trouble, _) = &verdict {
                    job.history_mut().may_have_run |= is_grant || replies.hides_effects(trouble);
                }
                settle(job, verdict);
            }
        }
    }
}

fn read_confirmation(reply: Option<Value>) -> Result<(), StoreError> {
    let message = match reply {
        Some(Value::Int(1..)) => return Ok(()),
        reply => match reply.as_ref().and_then(error_text) {
            Some(error) => format!(
                "Redis refused WAIT ({error}); allow that command, or set store.replica_ack = \"off\""
            ),
            None => "no replica confirmed the write in time".into(),
        },
    };
    Err(StoreError::new(StoreErrorKind::Unconfirmed, message))
}
