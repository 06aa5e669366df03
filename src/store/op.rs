//! The contract that every store keeps. Each operation is atomic and safe to repeat.

use std::time::Duration;

use bytes::Bytes;

use super::{Key, Name, Token};

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// Replies `Granted`, `Busy` or `Found`.
    Acquire(Acquire),
    /// Replies `Done` if `token` holds the lock, else `Missing`.
    Renew { lock: Name, token: Token, ttl: Duration },
    /// Replies `Done` if the token held the lock, else `Missing`.
    Release(Release),
    /// Replies `Seen`.
    Peek { lock: Name, record: Key },
    /// Deletes a lock whoever holds it. Replies `Done` or `Missing`.
    Break { lock: Name },
    /// Deletes a record unless the lock of the same name is held. Replies `Done`, `Missing` or `Busy`.
    Forget { name: Name },
}

impl Op {
    pub(crate) fn lock(&self) -> Name {
        match self {
            Self::Acquire(Acquire { lock, .. })
            | Self::Renew { lock, .. }
            | Self::Peek { lock, .. }
            | Self::Break { lock }
            | Self::Forget { name: lock } => *lock,
            Self::Release(release) => release.key.name(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Acquire {
    pub(crate) lock: Name,
    pub(crate) token: Token,
    /// Shown to whoever finds the lock held.
    pub(crate) note: Bytes,
    pub(crate) ttl: Duration,
    pub(crate) waiting: Waiting,
    pub(crate) fenced: bool,
    pub(crate) probe: Option<Box<Probe>>,
    /// How long the holder's answer stays for those who waited on it, if it leaves one.
    pub(crate) share: Option<Duration>,
}

/// How an acquire behaves towards other holders and waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiting {
    No,
    /// Marks a held lock as awaited, so that its release is announced.
    Listening,
    /// Also gives way to whoever holds the turnstile.
    InTurn,
    /// Also takes the turnstile if it is free, so as to go next.
    Starving,
}

impl Waiting {
    pub(crate) fn takes_turns(self) -> bool {
        matches!(self, Self::InTurn | Self::Starving)
    }
}

/// A record to look at before a free lock is taken.
#[derive(Clone, Debug)]
pub(crate) enum Probe {
    /// Stop if the record starts with `prefix`, unless the lock `behind` is held.
    Match { record: Name, prefix: Bytes, behind: Option<Name> },
    /// Stop if there is a record. Otherwise write `marker` there, for `keep`.
    Mark { record: Name, marker: Bytes, keep: Duration },
}

impl Probe {
    pub(crate) fn record(&self) -> Name {
        let (Self::Match { record, .. } | Self::Mark { record, .. }) = self;
        *record
    }

    pub(crate) fn marker(&self) -> Option<&Bytes> {
        match self {
            Self::Match { .. } => None,
            Self::Mark { marker, .. } => Some(marker),
        }
    }
}

impl Acquire {
    /// Long enough to span two re-checks by its holder.
    pub(crate) const TURNSTILE_TTL: Duration = Duration::from_millis(500);

    pub(crate) fn new(lock: Name, token: Token, ttl: Duration) -> Self {
        let (note, waiting) = (Bytes::new(), Waiting::No);
        Self { lock, token, note, ttl, waiting, fenced: false, probe: None, share: None }
    }

    pub(crate) fn marker(&self) -> Option<&Bytes> {
        self.probe.as_deref().and_then(Probe::marker)
    }

    /// The release that leaves the store as if this had never been granted.
    pub(crate) fn undo(&self) -> Release {
        let settle = (self.probe.is_some() || self.share.is_some()).then(|| {
            Box::new(Settle {
                record: self.probe.as_deref().map_or(self.lock, Probe::record),
                marker: self.marker().cloned(),
                answer: Bytes::new(),
                keep: None,
                share: self.share,
            })
        });
        Release { key: Key::Lock(self.lock), token: self.token, settle }
    }
}

/// Deletes a lock or turnstile if `token` holds it, and announces that if it was awaited.
#[derive(Clone, Debug)]
pub(crate) struct Release {
    pub(crate) key: Key,
    pub(crate) token: Token,
    pub(crate) settle: Option<Box<Settle>>,
}

/// What a release does to records. The lock goes even if this fails.
#[derive(Clone, Debug)]
pub(crate) struct Settle {
    pub(crate) record: Name,
    /// What the acquire wrote. It is replaced if `keep` is set, and deleted if not.
    pub(crate) marker: Option<Bytes>,
    /// Empty when the attempt came to nothing, so that a waiter may try for itself.
    pub(crate) answer: Bytes,
    /// Stores the answer as the record for this long. Another's record is replaced only by a
    /// holder that wrote no marker and still has the lock.
    pub(crate) keep: Option<Duration>,
    /// Leaves the answer under [`Key::Answer`] for this long, if the lock was awaited or lost.
    pub(crate) share: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Holder {
    pub(crate) token: Token,
    pub(crate) note: Bytes,
    /// Zero for a lock that is not fenced.
    pub(crate) fence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    /// `record` is one that a [`Probe::Match`] passed over. `fence` is the store's time in
    /// microseconds, or one more than the last fence if that is later.
    Granted {
        fence: u64,
        record: Option<Bytes>,
    },
    Busy(Holder),
    Found(Bytes),
    Done,
    Missing,
    Seen(Box<Seen>),
}

/// A lock and a record, each with the time that it has left.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seen {
    pub(crate) holder: Option<(Holder, Duration)>,
    pub(crate) record: Option<(Bytes, Duration)>,
}

impl Reply {
    pub(crate) fn into_seen(self) -> Seen {
        match self {
            Self::Seen(seen) => *seen,
            _ => Seen::default(),
        }
    }
}
