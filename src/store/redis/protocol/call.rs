//! Writes jobs as one script call. The scripts' headers give the layouts.

use std::{io::Write, sync::LazyLock, time::Duration};

use redis::{Cmd, Pipeline, RedisWrite};

use super::format::{Keys, write_lock};
use crate::store::{Acquire, Key, Op, Token, Waiting, redis::job::Job};

/// A record of this length does not go through Lua. `each.lua` has the same two numbers.
const INLINE: usize = 4096;
/// How much of such a record does. A reply of just this length is taken to be a start.
pub(super) const START: usize = 512;
/// Longer than TCP keeps trying to deliver the bytes of a closed connection.
pub(super) const LATEST_ARRIVAL: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Script {
    Acquire,
    Release,
    Renew,
    Peek,
    Forget,
}

macro_rules! sources {
    ($($name:literal),+) => {
        [$(concat!(include_str!("lua/each.lua"), include_str!(concat!("lua/", $name, ".lua")))),+]
    };
}
/// By [`Script`].
const SOURCES: [&str; 5] = sources!("acquire", "release", "renew", "peek", "forget");
static SCRIPTS: LazyLock<[redis::Script; 5]> = LazyLock::new(|| SOURCES.map(redis::Script::new));

pub(super) fn load_scripts(pipeline: &mut Pipeline) {
    for source in SOURCES {
        pipeline.cmd("SCRIPT").arg("LOAD").arg(source);
    }
}

impl Script {
    pub(super) fn of(op: &Op) -> Self {
        match op {
            Op::Acquire(..) => Self::Acquire,
            Op::Release(..) => Self::Release,
            Op::Renew { .. } => Self::Renew,
            Op::Peek { .. } => Self::Peek,
            Op::Forget { .. } => Self::Forget,
        }
    }

    /// `tag` is that of the script's own keys.
    pub(super) fn call(self, jobs: &[Job], keys: &Keys, tag: u16, connection: Token) -> Cmd {
        let void = matches!(self, Self::Acquire | Self::Forget).then(|| keys.void(tag, connection));
        let counter = (self == Self::Acquire).then(|| keys.fence(tag));
        let own = [void, counter].into_iter().flatten();
        let others = || jobs.iter().flat_map(|job| other_keys(job).into_iter().flatten());
        let count = jobs.len() + own.clone().count() + others().count();

        let mut command = Cmd::with_capacity(count * 3 + 5, count * 160 + 128);
        command.arg("EVALSHA").arg(SCRIPTS[self as usize].get_hash()).arg(count);
        for key in jobs.iter().map(|job| keys.of(job.op.key())).chain(own) {
            command.arg(key);
        }
        for key in others() {
            command.arg(keys.of(key));
        }
        command.arg(jobs.len()).arg((self == Self::Release).then_some(&keys.channel));
        jobs.iter().for_each(|job| write_arguments(job, &mut command));
        command
    }
}

/// Rounds up, so that nothing expires in Redis before it does by the local clock.
pub(super) fn millis(duration: Duration) -> u64 {
    (duration.as_secs() * 1000 + u64::from(duration.subsec_nanos().div_ceil(1_000_000))).max(1)
}

/// A payload to set ahead of the script, and where.
pub(super) fn staged(job: &Job) -> Option<(Key, &[u8])> {
    let Op::Release(release, _) = &job.op else { return None };
    let (settle, answer) =
        (release.settle.as_ref()?, Key::answer(release.key.name(), release.token));
    settle.keep.or(settle.share)?;
    let whole = &settle.payload.as_ref()?.whole;
    (whole.len() >= INLINE).then_some((answer, whole))
}

/// The record that the job reads.
pub(super) fn record_read(op: &Op) -> Option<Key> {
    match op {
        Op::Acquire(acquire, _) => Some(Key::Record(acquire.probe.as_ref()?.record)),
        Op::Peek { record, .. } => Some(*record),
        _ => None,
    }
}

fn other_keys(job: &Job) -> [Option<Key>; 3] {
    match &job.op {
        Op::Acquire(Acquire { lock, waiting, probe, .. }, _) => [
            (*waiting >= Waiting::InTurn).then_some(Key::Turnstile(*lock)),
            record_read(&job.op),
            probe.as_ref().and_then(|probe| probe.behind).map(Key::Lock),
        ],
        Op::Release(release, _) => release.settle.as_ref().map_or([None; 3], |settle| {
            let answer = Key::answer(release.key.name(), release.token);
            [
                settle.second_lock.map(|(lock, _)| Key::Lock(lock)),
                (settle.marker.is_some() || settle.keep.is_some())
                    .then_some(Key::Record(settle.record)),
                (settle.share.is_some() || staged(job).is_some()).then_some(answer),
            ]
        }),
        Op::Renew { .. } => [None; 3],
        Op::Peek { record, .. } => [Some(*record), None, None],
        Op::Forget { name, token, .. } => {
            [Some(Key::Record(*name)), Some(Key::answer(*name, *token)), None]
        }
    }
}

fn write_arguments(job: &Job, command: &mut Cmd) {
    match &job.op {
        Op::Acquire(acquire, _) => {
            let (probe, waiting) = (acquire.probe.as_deref(), acquire.waiting);
            let marker = probe.and_then(|probe| probe.marker.as_ref());
            let ignore = probe.and_then(|probe| probe.ignore.as_deref());
            let flags = [
                ("listen", waiting >= Waiting::Listening),
                ("starving", waiting == Waiting::Starving),
                ("ignore", ignore.is_some()),
                ("fenced", acquire.is_fenced),
                ("record", probe.is_some()),
                ("behind", probe.is_some_and(|probe| probe.behind.is_some())),
            ];
            let numbers = [
                ("ttl", Some(millis(acquire.ttl))),
                ("turnstile", (waiting >= Waiting::InTurn).then(|| millis(Acquire::TURNSTILE_TTL))),
                ("marker", marker.map(|(_, keep)| millis(*keep))),
            ];
            write_options(command, &flags, &numbers);
            write_lock(command, acquire.token, acquire.is_fenced, &acquire.note);
            command
                .arg(probe.map(|probe| &probe.prefix[..]))
                .arg(ignore)
                .arg(marker.map(|(bytes, _)| &bytes[..]));
        }
        Op::Release(release, _) => {
            let Some(settle) = &release.settle else {
                write_options(command, &[], &[]).arg(&release.token.0[..]);
                return;
            };
            let is_staged = staged(job).is_some();
            let second = settle.second_lock.as_ref().map(|(_, token)| &token.0[..]);
            let marker = settle.marker.as_deref();
            // A late record must not outstay its time, and stop a later, deliberate repeat.
            let delay = job.history.as_ref().map(|_| job.queued_at.elapsed()).unwrap_or_default();
            let keep = settle.keep.map(|keep| millis(keep.saturating_sub(delay)));
            let share = settle.share.map(millis);
            let payload = settle.payload.as_ref().map_or(&[][..], |payload| {
                if is_staged { &payload.fallback } else { &payload.whole }
            });
            let flags =
                [("second", second.is_some()), ("marker", marker.is_some()), ("staged", is_staged)];
            write_options(command, &flags, &[("keep", keep), ("share", share)]);
            command
                .arg(&release.token.0[..])
                .arg(second)
                .arg(marker)
                .arg(keep.or(share).map(|_| payload));
        }
        Op::Renew { token, ttl, .. } => {
            write_options(command, &[], &[("ttl", Some(millis(*ttl)))]).arg(&token.0[..]);
        }
        Op::Peek { .. } => {
            write_options(command, &[], &[]);
        }
        Op::Forget { .. } => {
            write_options(command, &[], &[("receipt", Some(millis(LATEST_ARRIVAL)))]);
        }
    }
}

fn write_options<'a>(
    command: &'a mut Cmd,
    flags: &[(&str, bool)],
    numbers: &[(&str, Option<u64>)],
) -> &'a mut Cmd {
    // The writer is a `Vec`.
    let mut text = command.writer_for_next_arg();
    for (name, _) in flags.iter().filter(|(_, is_set)| *is_set) {
        let _ = write!(text, "{name} ");
    }
    for (name, number) in numbers.iter().filter_map(|(name, number)| Some((name, (*number)?))) {
        let _ = write!(text, "{name}={number} ");
    }
    drop(text);
    command
}
