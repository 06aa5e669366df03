//! Turns jobs of one shape into one script call. The scripts' headers give the layouts.

use std::{sync::LazyLock, time::Duration};

use redis::{Cmd, Pipeline};

use super::{
    format::{Keys, LockValue},
    job::Job,
};
use crate::store::{Acquire, Key, Op, Probe, Settle, Token, Waiting};

/// Longer than TCP keeps trying to deliver the bytes of a closed connection.
const VOID_TTL: Duration = Duration::from_secs(15 * 60);

/// In the order that a batch runs them, so that a lock can be released and taken in one trip.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Script {
    Release,
    Break,
    Forget,
    Renew,
    Peek,
    Acquire,
}

const SOURCES: [&str; 6] = [
    include_str!("lua/release.lua"),
    include_str!("lua/break.lua"),
    include_str!("lua/forget.lua"),
    include_str!("lua/renew.lua"),
    include_str!("lua/peek.lua"),
    include_str!("lua/acquire.lua"),
];

static SCRIPTS: LazyLock<[redis::Script; 6]> = LazyLock::new(|| SOURCES.map(redis::Script::new));

/// Loads all scripts at once, so that none of a batch's calls overtakes another by being cached.
pub(super) fn load_scripts(pipeline: &mut Pipeline) {
    for source in SOURCES {
        pipeline.cmd("SCRIPT").arg("LOAD").arg(source);
    }
}

/// All that the jobs of one call have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    script: Script,
    /// Zero outside a Cluster, where one call can span all tags.
    tag: u16,
    options: u8,
    is_asking: bool,
    millis: [u64; 2],
}

/// Rounds up, so that nothing expires in Redis before it does by the local clock.
fn millis(duration: Duration) -> u64 {
    duration.as_secs() * 1000 + u64::from(duration.subsec_nanos().div_ceil(1_000_000))
}

fn bits<const N: usize>(flags: [bool; N]) -> u8 {
    flags.iter().rev().fold(0, |bits, flag| bits << 1 | u8::from(*flag))
}

impl Shape {
    pub(super) fn of(job: &Job, is_cluster: bool) -> Self {
        let (script, options, durations) = match &job.op {
            Op::Acquire(acquire) => {
                let (matches, behind, keep) = match acquire.probe.as_deref() {
                    None => (false, false, None),
                    Some(Probe::Match { behind, .. }) => (true, behind.is_some(), None),
                    Some(Probe::Mark { keep, .. }) => (false, false, Some(*keep)),
                };
                let options = bits([
                    acquire.waiting != Waiting::No,
                    acquire.waiting.takes_turns(),
                    acquire.waiting == Waiting::Starving,
                    acquire.fenced,
                    matches,
                    behind,
                    keep.is_some(),
                ]);
                (Script::Acquire, options, [Some(acquire.ttl), keep])
            }
            Op::Release(release) => match release.settle.as_deref() {
                None => (Script::Release, 0, [None; 2]),
                Some(Settle { marker, keep, share, .. }) => {
                    let options = bits([marker.is_some(), keep.is_some(), share.is_some()]);
                    (Script::Release, options, [*share, None])
                }
            },
            Op::Renew { ttl, .. } => (Script::Renew, 0, [Some(*ttl), None]),
            Op::Peek { .. } => (Script::Peek, 0, [None; 2]),
            Op::Break { .. } => (Script::Break, 0, [None; 2]),
            Op::Forget { .. } => (Script::Forget, 0, [None; 2]),
        };
        Self {
            script,
            tag: if is_cluster { job.op.lock().tag } else { 0 },
            options,
            is_asking: job.history().is_some_and(|past| past.is_asking),
            millis: durations.map(|duration| duration.map_or(0, millis)),
        }
    }
}

/// Where one call's jobs and replies lie in a batch.
pub(super) struct Call {
    pub(super) jobs: usize,
    /// Commands ahead of the script, of which only errors matter.
    pub(super) before: usize,
    /// Commands after the script. The last, if any, reads the jobs' records.
    pub(super) after: usize,
    pub(super) is_fenced: bool,
}

impl Call {
    pub(super) fn write(
        pipeline: &mut Pipeline,
        shape: Shape,
        jobs: &[Job],
        keys: &Keys,
        connection: Token,
    ) -> Self {
        let mut add = |command: Cmd| {
            if shape.is_asking {
                pipeline.cmd("ASKING");
            }
            pipeline.add_command(command);
            1 + usize::from(shape.is_asking)
        };
        let mut before = 0;
        let mut doubts: Vec<_> =
            jobs.iter().filter_map(Job::history).flat_map(|past| &past.doubts).collect();
        doubts.sort_unstable_by_key(|doubt| doubt.0);
        doubts.dedup();
        for doubt in doubts {
            before += add(set(keys.void(shape.tag, *doubt), b"", VOID_TTL));
        }
        for (key, answer, ttl) in jobs.iter().filter_map(|job| staged_answer(&job.op)) {
            before += add(set(keys.of(key), answer, ttl));
        }
        let is_fenced = matches!(&jobs[0].op, Op::Acquire(acquire) if acquire.fenced);
        before += add(script(shape, jobs, keys, connection, is_fenced)) - 1;

        let mut after = 0;
        if read_record(&jobs[0].op).is_some() {
            let mut read = sized_command("MGET", jobs.len());
            for record in jobs.iter().filter_map(|job| read_record(&job.op)) {
                read.arg(keys.of(record));
            }
            after = add(read);
        }
        Self { jobs: jobs.len(), before, after, is_fenced }
    }
}

fn sized_command(name: &str, arguments: usize) -> Cmd {
    let mut command = Cmd::with_capacity(arguments + 10, arguments * 64 + 200);
    command.arg(name);
    command
}

fn set(key: impl redis::ToRedisArgs, value: &[u8], ttl: Duration) -> Cmd {
    let mut command = Cmd::with_capacity(4, value.len() + 128);
    command.arg("PSETEX").arg(key).arg(millis(ttl)).arg(value);
    command
}

fn script(shape: Shape, jobs: &[Job], keys: &Keys, connection: Token, is_fenced: bool) -> Cmd {
    let columns = key_columns(&jobs[0].op).map(|key| key.is_some());
    let width = columns.iter().filter(|is_used| **is_used).count();
    let is_acquire = shape.script == Script::Acquire;
    let mut command = sized_command("EVALSHA", jobs.len() * (width + 2));
    command.arg(SCRIPTS[shape.script as usize].get_hash());
    command.arg(usize::from(is_acquire) + usize::from(is_fenced) + width * jobs.len());
    if is_fenced {
        command.arg(keys.fence(shape.tag));
    }
    for column in (0..columns.len()).filter(|column| columns[*column]) {
        for key in jobs.iter().filter_map(|job| key_columns(&job.op)[column]) {
            command.arg(keys.of(key));
        }
        if is_acquire && column == 0 {
            command.arg(keys.void(shape.tag, connection));
        }
    }

    let (options, [first, second]) = (u32::from(shape.options), shape.millis);
    match shape.script {
        Script::Acquire => {
            command.arg(options).arg(first).arg(second).arg(millis(Acquire::TURNSTILE_TTL))
        }
        Script::Release => command.arg(options).arg(first).arg(&keys.channel),
        Script::Renew => command.arg(first),
        Script::Break => command.arg(&keys.channel),
        Script::Peek | Script::Forget => &mut command,
    };
    for job in jobs {
        match &job.op {
            Op::Acquire(acquire) => command.arg(LockValue(acquire)),
            Op::Release(release) => command.arg(&release.token.0[..]),
            Op::Renew { token, .. } => command.arg(&token.0[..]),
            _ => break,
        };
    }
    for bytes in jobs.iter().map_while(|job| record_argument(&job.op)) {
        command.arg(bytes);
    }
    command
}

/// One job's row of the script's keys. Jobs of one shape fill the same columns.
fn key_columns(op: &Op) -> [Option<Key>; 4] {
    let lock = Some(Key::Lock(op.lock()));
    match op {
        Op::Acquire(acquire) => {
            let turnstile = acquire.waiting.takes_turns().then_some(Key::Turnstile(acquire.lock));
            let rival = match acquire.probe.as_deref() {
                Some(Probe::Match { behind, .. }) => behind.map(Key::Lock),
                _ => None,
            };
            [lock, turnstile, rival, read_record(op)]
        }
        Op::Release(release) => {
            let settle = release.settle.as_deref();
            let touched = settle.filter(|settle| settle.keep.is_some() || settle.marker.is_some());
            let record = touched.map(|settle| Key::Record(settle.record));
            [Some(release.key), record, staged_answer(op).map(|(key, ..)| key), None]
        }
        Op::Peek { record, .. } => [lock, Some(*record), None, None],
        Op::Forget { name } => [lock, Some(Key::Record(*name)), None, None],
        Op::Renew { .. } | Op::Break { .. } => [lock, None, None, None],
    }
}

/// The prefix or marker that the script compares with the record.
fn record_argument(op: &Op) -> Option<&[u8]> {
    match op {
        Op::Acquire(acquire) => match acquire.probe.as_deref()? {
            Probe::Match { prefix: bytes, .. } | Probe::Mark { marker: bytes, .. } => Some(bytes),
        },
        Op::Release(release) => release.settle.as_ref()?.marker.as_deref(),
        _ => None,
    }
}

/// An answer to set ahead of the script. Like every record, it bypasses Lua.
fn staged_answer(op: &Op) -> Option<(Key, &[u8], Duration)> {
    let Op::Release(release) = op else { return None };
    let settle = release.settle.as_ref()?;
    let key = Key::answer(release.key.name(), release.token);
    Some((key, &settle.answer, settle.keep.or(settle.share)?))
}

/// A record to read after the script.
fn read_record(op: &Op) -> Option<Key> {
    match op {
        Op::Acquire(acquire) => acquire.probe.as_ref().map(|probe| Key::Record(probe.record())),
        Op::Peek { record, .. } => Some(*record),
        _ => None,
    }
}
