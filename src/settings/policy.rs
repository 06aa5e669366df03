//! The complete, checked settings that apply to one request.

use std::time::Duration;

use axum::http::{Method, StatusCode};

use super::{
    Anonymous, Fingerprint, IdempotencyKey, LockBy, Mode, OnDisconnect, OnDuplicate, OnStoreError,
    Origin, Overrides, SettingError, Source, error::check_duration,
};

const MIB: usize = 1024 * 1024;
const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct Policy {
    pub(crate) mode: Mode,
    pub(crate) identity: Source,
    pub(crate) methods: Vec<Method>,
    pub(crate) lock_by: LockParts,
    pub(crate) ttl: Duration,
    pub(crate) status: StatusCode,
    pub(crate) anonymous: Anonymous,
    pub(crate) on_store_error: OnStoreError,
    pub(crate) on_disconnect: OnDisconnect,
    pub(crate) finish_timeout: Duration,
    pub(crate) on_duplicate: OnDuplicate,
    pub(crate) max_wait: Duration,
    pub(crate) remember: Duration,
    pub(crate) idempotency_key: IdempotencyKey,
    pub(crate) idempotency_from: Source,
    pub(crate) retention: Duration,
    pub(crate) retry_failed: bool,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) max_request_body: usize,
    pub(crate) max_stored_response: usize,
    pub(crate) max_waiters: usize,
    pub(crate) max_buffered: usize,
}

/// `lock_by` as a set, so that the order in which it was written does not change a key.
#[derive(Debug, Default)]
pub(crate) struct LockParts {
    pub(crate) identity: bool,
    pub(crate) method: bool,
    pub(crate) path: bool,
    pub(crate) query: bool,
    pub(crate) body: bool,
    pub(crate) sources: Vec<Source>,
}

impl LockParts {
    fn new(parts: Vec<LockBy>) -> Result<Self, SettingError> {
        if parts.is_empty() {
            let problem = "it is empty; list identity, method, path, query, body or a source";
            return Err(SettingError::new("lock_by", problem));
        }
        let mut set = Self::default();
        for part in parts {
            match part {
                LockBy::Identity => set.identity = true,
                LockBy::Method => set.method = true,
                LockBy::Path => set.path = true,
                LockBy::Query => set.query = true,
                LockBy::Body => set.body = true,
                LockBy::Source(source) => set.sources.push(source),
            }
        }
        let labels = |source: &Source| -> Vec<String> {
            source.alternatives().iter().map(|each| each.label.clone()).collect()
        };
        set.sources.sort_by_cached_key(labels);
        set.sources.dedup_by_key(|source| labels(source));
        Ok(set)
    }
}

impl Policy {
    /// Fills in the defaults and checks the result. `path` is the route's, if this is one.
    pub(super) fn new(given: Overrides, path: Option<&str>) -> Result<Self, SettingError> {
        let on_duplicate = given.on_duplicate.unwrap_or_default();
        let remember = if on_duplicate == OnDuplicate::Replay { 5 } else { 0 };
        let lock_by = vec![LockBy::Identity, LockBy::Method, LockBy::Path];
        let no_identity = "it is required; name what tells users apart, such as cookie:session";
        let policy = Self {
            mode: given.mode.unwrap_or_default(),
            identity: given.identity.ok_or_else(|| SettingError::new("identity", no_identity))?,
            methods: match given.methods {
                Some(names) => parse_methods(&names)?,
                None => vec![Method::POST, Method::PUT, Method::PATCH, Method::DELETE],
            },
            lock_by: LockParts::new(given.lock_by.unwrap_or(lock_by))?,
            ttl: given.ttl.unwrap_or(Self::DEFAULT_TTL),
            status: given.status.unwrap_or(StatusCode::CONFLICT),
            anonymous: given.anonymous.unwrap_or_default(),
            on_store_error: given.on_store_error.unwrap_or_default(),
            on_disconnect: given.on_disconnect.unwrap_or_default(),
            finish_timeout: given.finish_timeout.unwrap_or(Duration::from_secs(5 * 60)),
            on_duplicate,
            max_wait: given.max_wait.unwrap_or(Duration::from_secs(10)),
            remember: given.remember.unwrap_or(Duration::from_secs(remember)),
            idempotency_key: given.idempotency_key.unwrap_or_default(),
            idempotency_from: given.idempotency_from.unwrap_or_else(Self::default_key_source),
            retention: given.retention.unwrap_or(Duration::from_secs(24 * 60 * 60)),
            retry_failed: given.retry_failed.unwrap_or(false),
            fingerprint: given.fingerprint.unwrap_or_default(),
            max_request_body: given.max_request_body.unwrap_or(2 * MIB),
            max_stored_response: given.max_stored_response.unwrap_or(MIB / 4),
            max_waiters: given.max_waiters.unwrap_or(1000),
            max_buffered: given.max_buffered.unwrap_or(256 * MIB),
        };
        policy.check_ranges()?;
        policy.check_sources(path)?;
        policy.check_answers_stay_private()?;
        Ok(policy)
    }

    pub(crate) const DEFAULT_TTL: Duration = Duration::from_secs(10);

    pub(super) fn default_key_source() -> Source {
        Source::header("idempotency-key")
    }

    pub(crate) fn honours_keys(&self) -> bool {
        self.idempotency_key != IdempotencyKey::Off
    }

    /// Whether requests without an idempotency key are compared by fingerprint.
    pub(crate) fn compares(&self) -> bool {
        self.on_duplicate == OnDuplicate::Replay || !self.remember.is_zero()
    }

    pub(crate) fn may_wait(&self) -> bool {
        self.on_duplicate != OnDuplicate::Reject && self.mode == Mode::Enforce
    }

    fn check_ranges(&self) -> Result<(), SettingError> {
        check_ttl(self.ttl)?;
        check_duration("finish_timeout", self.finish_timeout, MILLISECOND)?;
        check_duration("max_wait", self.max_wait, Duration::ZERO)?;
        check_duration("remember", self.remember, Duration::ZERO)?;
        check_duration("retention", self.retention, MILLISECOND)?;
        if !matches!(self.status, StatusCode::CONFLICT | StatusCode::TOO_MANY_REQUESTS) {
            let problem = format!("{} is not allowed; use 409 or 429", self.status.as_u16());
            return Err(SettingError::new("status", problem));
        }
        let limits = [
            ("max_request_body", self.max_request_body > 1024 * MIB, "use 1GiB at most"),
            ("max_stored_response", self.max_stored_response > 64 * MIB, "use 64MiB at most"),
            ("max_waiters", self.max_waiters == 0, "use at least 1, or on_duplicate = \"reject\""),
            ("max_buffered", self.max_buffered == 0, "use at least 1 byte"),
        ];
        match limits.into_iter().find(|(_, broken, _)| *broken) {
            Some((setting, _, fix)) => {
                Err(SettingError::new(setting, format!("out of range; {fix}")))
            }
            None => Ok(()),
        }
    }

    fn check_sources(&self, path: Option<&str>) -> Result<(), SettingError> {
        self.identity.check("identity", path)?;
        self.idempotency_from.check("idempotency_from", path)?;
        if self.idempotency_from.has(|origin| matches!(origin, Origin::Peer | Origin::Fixed(_))) {
            let problem = "peer and fixed do not change between requests; \
                           use a header, cookie, query, param, form or json source";
            return Err(SettingError::new("idempotency_from", problem));
        }
        self.lock_by.sources.iter().try_for_each(|source| source.check("lock_by", path))
    }

    /// A stored answer may only go to the user who caused it.
    fn check_answers_stay_private(&self) -> Result<(), SettingError> {
        let replays = self.on_duplicate == OnDuplicate::Replay;
        let feature = match (replays, self.honours_keys()) {
            (true, _) => "on_duplicate = \"replay\"",
            (false, true) => "idempotency_key",
            (false, false) => return Ok(()),
        };
        let is_fixed = self.identity.has(|origin| matches!(origin, Origin::Fixed(_)));
        let (setting, cause, fix) = if self.identity.has(|origin| matches!(origin, Origin::Peer)) {
            ("identity", "many users share one peer address", "use a cookie or header")
        } else if !self.lock_by.identity {
            ("lock_by", "it lacks identity", "add identity")
        } else if replays && is_fixed && self.idempotency_key != IdempotencyKey::Required {
            ("identity", "all callers share a fixed identity", "set idempotency_key = \"required\"")
        } else {
            return Ok(());
        };
        let problem = format!("{cause}, so {feature} could give one user another's answer; {fix}");
        Err(SettingError::new(setting, problem))
    }
}

/// Below the minimum, timers are too coarse to renew in time.
pub(crate) fn check_ttl(ttl: Duration) -> Result<(), SettingError> {
    check_duration("ttl", ttl, Duration::from_millis(10))
}

fn parse_methods(names: &[String]) -> Result<Vec<Method>, SettingError> {
    let refuse =
        |problem| SettingError::new("methods", format!("{problem}; list names such as POST"));
    if names.is_empty() {
        return Err(refuse("it is empty, so nothing would be guarded".into()));
    }
    let parse = |name: &String| {
        let method = name.trim().to_ascii_uppercase().parse();
        method.map_err(|_| refuse(format!("{name:?} is not an HTTP method")))
    };
    names.iter().map(parse).collect()
}
