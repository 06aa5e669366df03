//! Reads what Redis said about each job of a call.

use std::{time::Duration, vec::IntoIter};

use bytes::Bytes;
use redis::Value;

use super::{
    call::Call,
    format::{parse_fence, parse_holder},
    job::Job,
};
use crate::store::{Op, Probe, Reply, StoreError, StoreErrorKind, op::Seen};

pub(super) enum Verdict {
    Reply(Reply),
    Trouble(Trouble, StoreError),
}

/// What an error calls for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    /// Another Cluster node has the slot, for good or for this one try.
    Redirect {
        address: String,
        is_final: bool,
    },
    ScriptsFlushed,
    NotPrimary,
    /// Likely to pass within the job's deadline.
    Brief,
    /// The caller hears at once, but a release is tried again.
    Lasting,
    Permanent,
}

impl Verdict {
    pub(super) fn from_error(message: &str) -> Self {
        // Redis 6.2 puts the script's name and line ahead of the code.
        let has = |code: &str| message.split([' ', '-']).any(|word| word == code);
        let mut hint = "";
        let trouble = if message.starts_with("MOVED ") || message.starts_with("ASK ") {
            hint = "; if this is a Redis Cluster, use store.cluster in place of store.url";
            let address = message.rsplit(' ').next().unwrap_or_default().into();
            Trouble::Redirect { address, is_final: has("MOVED") }
        } else if has("NOSCRIPT") {
            Trouble::ScriptsFlushed
        } else if has("READONLY") || has("MASTERDOWN") {
            Trouble::NotPrimary
        } else if ["TRYAGAIN", "CLUSTERDOWN", "LOADING", "BUSY"].into_iter().any(has) {
            Trouble::Brief
        } else if ["OOM", "NOREPLICAS", "MISCONF"].into_iter().any(has) {
            Trouble::Lasting
        } else {
            if has("CROSSSLOT") {
                hint = "; this is a Redis Cluster, so use store.cluster in place of store.url";
            }
            Trouble::Permanent
        };
        let message = format!("Redis answered: {message}{hint}");
        Self::Trouble(trouble, StoreError::new(StoreErrorKind::Rejected, message))
    }

    pub(super) fn trouble(trouble: Trouble, message: &str) -> Self {
        Self::Trouble(trouble, StoreError::new(StoreErrorKind::Rejected, message))
    }
}

pub(super) fn error_text(value: &Value) -> Option<String> {
    let Value::ServerError(error) = value else { return None };
    Some(format!("{} {}", error.code(), error.details().unwrap_or_default()))
}

/// The replies to one call.
pub(super) struct Replies {
    /// The first error among its commands. It stands for every job.
    error: Option<String>,
    script_ran: bool,
    letters: IntoIter<u8>,
    details: IntoIter<Value>,
    records: IntoIter<Value>,
    fence: Option<u64>,
}

impl Replies {
    pub(super) fn take(call: &Call, values: &mut impl Iterator<Item = Value>) -> Self {
        let mut error = None;
        let mut last_array_of = |count| {
            let mut last = Vec::new();
            for value in values.take(count) {
                error = error.take().or_else(|| error_text(&value));
                last = if let Value::Array(items) = value { items } else { Vec::new() };
            }
            last.into_iter()
        };
        let mut details = last_array_of(call.before + 1);
        let records = last_array_of(call.after);
        let letters = bytes(details.next());
        let script_ran = letters.is_some();
        let fence = match call.is_fenced {
            true => bytes(details.next()).and_then(|digits| parse_fence(&digits)),
            false => Some(0),
        };
        let letters = letters.unwrap_or_default().into_iter();
        Self { error, script_ran, letters, details, records, fence }
    }

    /// Whether an error hides what the script did: one in another command, or one that may have
    /// stopped the script halfway.
    pub(super) fn hides_effects(&self, trouble: &Trouble) -> bool {
        self.error.is_some() && (self.script_ran || *trouble == Trouble::Permanent)
    }

    /// The verdict on the call's next job.
    pub(super) fn next(&mut self, job: &Job) -> Verdict {
        if let Some(error) = &self.error {
            return Verdict::from_error(error);
        }
        self.read(&job.op).unwrap_or_else(|| {
            Verdict::trouble(Trouble::Permanent, "Redis gave a reply of an unexpected shape")
        })
    }

    fn read(&mut self, op: &Op) -> Option<Verdict> {
        let record = bytes(self.records.next()).map(Bytes::from);
        Some(Verdict::Reply(match (self.letters.next()?, op) {
            (b'y', Op::Acquire(acquire)) => Reply::Granted {
                fence: self.fence?,
                record: record.filter(|_| acquire.marker().is_none()),
            },
            (b'y', _) => Reply::Done,
            (b'n', _) => Reply::Missing,
            (b'b', _) => Reply::Busy(parse_holder(bytes(self.details.next())?.into())),
            (b'f', Op::Acquire(acquire)) => match (record, acquire.probe.as_deref()?) {
                (Some(record), Probe::Mark { .. }) => Reply::Found(record),
                (Some(record), Probe::Match { prefix, .. }) if record.starts_with(prefix) => {
                    Reply::Found(record)
                }
                _ => {
                    let message = "a record changed while it was read, or is not a string";
                    return Some(Verdict::trouble(Trouble::Brief, message));
                }
            },
            (b's', _) => {
                let value = bytes(self.details.next())?;
                let (lock_ttl, record_ttl) = (ttl(self.details.next())?, ttl(self.details.next())?);
                let holder = (!value.is_empty()).then(|| (parse_holder(value.into()), lock_ttl));
                Reply::Seen(Box::new(Seen {
                    holder,
                    record: record.map(|bytes| (bytes, record_ttl)),
                }))
            }
            (b'e', _) => {
                let message = bytes(self.details.next())?;
                return Some(Verdict::from_error(&String::from_utf8_lossy(&message)));
            }
            _ => return None,
        }))
    }
}

fn bytes(value: Option<Value>) -> Option<Vec<u8>> {
    if let Value::BulkString(bytes) = value? { Some(bytes) } else { None }
}

fn ttl(value: Option<Value>) -> Option<Duration> {
    let Value::Int(millis) = value? else { return None };
    Some(Duration::from_millis(millis.try_into().unwrap_or(0)))
}
