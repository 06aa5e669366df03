//! Derives the names of a request's locks and records. `docs/data-format.md` spells them out.

use axum::http::header::ORIGIN;
use percent_encoding::percent_decode;
use smallvec::{SmallVec, smallvec};

use super::{
    Incoming, Problem,
    sources::{Found, Value, combine, hash_optional},
};
use crate::{
    settings::{Anonymous, Fingerprint, IdempotencyKey, Identity},
    store::{Hasher, Name},
    submission::{Kind, Reference, Submission},
};

/// What a request must be admitted as before it runs, in order. Usually there is one.
pub(crate) type Claims = SmallVec<[Claim; 1]>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) submission: Submission,
    pub(crate) role: Role,
}

/// Which of the policy's rules apply to a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Those for duplicates without a key.
    Lock,
    Key,
    /// It is refused while it is in flight, and no more.
    Guest,
}

fn keyed_name(label: &str, identity: &[u8], key: &[u8]) -> Name {
    Hasher::new("key").part(label).part(identity).part(key).name()
}

impl Reference {
    /// The submission of the user whose identity is `value`, under an idempotency key.
    ///
    /// `source` is the one that gave the value, such as `Identity::header("x-api-key")`.
    /// `key` is without quotes.
    pub fn for_key(source: &Identity, value: impl AsRef<[u8]>, key: &str) -> Self {
        Self::for_key_parts(source, &[value], &[key])
    }

    /// Like [`Self::for_key`], where the identity or the key is [made of several](crate::Source::and).
    pub fn for_key_parts(source: &Identity, values: &[impl AsRef<[u8]>], key: &[&str]) -> Self {
        Self(keyed_name(&source.alternatives()[0].label, &combine(values), &combine(key)))
    }
}

impl Incoming<'_> {
    pub(crate) fn claims(mut self) -> Result<Claims, Problem> {
        let claim = self.claim()?;
        // Where release 0.1 gave this request another name, it takes both. It then finds what that
        // release stored, and shares a lock with it during a deploy.
        self.reads_as_first_release = self.was_read_differently.get();
        let former = self.reads_as_first_release.then(|| self.claim().ok()).flatten();
        Ok(match former.filter(|former| former.submission.lock != claim.submission.lock) {
            Some(former) => smallvec![former, claim],
            None => smallvec![claim],
        })
    }

    /// The record of its user's latest success on its path, if that takes no body to name.
    pub(crate) fn latest_success(&self) -> Option<Name> {
        let identity = self.find_filled(&self.policy.identity).ok()??;
        let is_keyed = self.policy.honours_keys() && matches!(self.find_key(), Ok(Some(_)));
        let by = &self.policy.lock_by;
        let has_record = !is_keyed && !self.policy.remember.is_zero() && (by.identity || by.path);
        has_record.then(|| self.latest_name(self.scope(Some(&identity)), &identity))
    }

    fn claim(&self) -> Result<Claim, Problem> {
        let policy = self.policy;
        let key = policy.honours_keys().then(|| self.find_key()).transpose()?.flatten();
        if key.is_none() && policy.idempotency_key == IdempotencyKey::Required {
            return Err(Problem::KeyRequired);
        }
        let identity = self.find_filled(&policy.identity)?;
        let likeness = |identity| self.likeness(identity, policy.fingerprint != Fingerprint::None);
        let (lock, kind, role) = match (&identity, key) {
            (None, key) if key.is_some() || policy.anonymous == Anonymous::Refuse => {
                return Err(Problem::IdentityRequired);
            }
            (None, _) if policy.lock_by.identity => (self.guest_lock()?, Kind::Plain, Role::Guest),
            (Some(identity), Some(key)) => {
                let lock = keyed_name(identity.label, &identity.value, &key);
                (lock, Kind::Keyed { likeness: likeness(identity)? }, Role::Key)
            }
            (Some(identity), None) if policy.compares() => {
                let (likeness, lock) = (likeness(identity)?, self.lock_name(Some(identity))?);
                (
                    lock,
                    Kind::Compared { record: self.latest_name(lock, identity), likeness },
                    Role::Lock,
                )
            }
            (identity, _) => (self.lock_name(identity.as_ref())?, Kind::Plain, Role::Lock),
        };
        Ok(Claim { submission: Submission { lock, kind }, role })
    }

    /// Only identical requests from one browser share it.
    fn guest_lock(&self) -> Result<Name, Problem> {
        let is_guarded =
            self.policy.anonymous == Anonymous::Guard && self.parts.headers.contains_key(ORIGIN);
        let address =
            is_guarded.then(|| self.client_address()).flatten().ok_or(Problem::Anonymous)?;
        self.body.ok_or(Problem::WantsGuestsBody)?;
        let likeness =
            self.likeness(&self.browser(&address), true).map_err(|_| Problem::Anonymous)?;
        Ok(Hasher::new("guest").part(likeness.fingerprint).part(likeness.mark()).name())
    }

    pub(super) fn hash_path(&self, hasher: &mut Hasher) {
        let segments = self.uri.path().as_bytes().split(|byte| *byte == b'/').skip(1);
        hasher.count(segments.clone().count());
        for segment in segments {
            hasher.part(Value::from(percent_decode(segment)));
        }
    }

    fn hash_place(&self, purpose: &str, identity: Option<&Found<'_>>, has_path: bool) -> Name {
        let mut hasher = Hasher::new(purpose);
        hash_optional(&mut hasher, identity);
        if has_path {
            self.hash_path(&mut hasher);
        }
        hasher.name()
    }

    fn scope(&self, identity: Option<&Found<'_>>) -> Name {
        let by = &self.policy.lock_by;
        self.hash_place("scope", identity.filter(|_| by.identity), by.path)
    }

    fn latest_name(&self, lock: Name, identity: &Found<'_>) -> Name {
        lock.beside(self.hash_place("latest", Some(identity), true).id)
    }

    /// The tag comes from the identity and path alone, so that locks for any method or body share
    /// a Cluster slot with the record of that path's latest success.
    fn lock_name(&self, identity: Option<&Found<'_>>) -> Result<Name, Problem> {
        let (by, scope) = (&self.policy.lock_by, self.scope(identity));
        let mut hasher = Hasher::new("lock");
        hasher.part(scope.id).part(if by.method { self.parts.method.as_str() } else { "" });
        if by.query {
            hasher.part("query").part(self.query());
        }
        if by.body {
            hasher.part("body").part(self.body_digest()?);
        }
        for source in &by.sources {
            hash_optional(&mut hasher, self.find_filled(source)?.as_ref());
        }
        let name = hasher.name();
        Ok(if by.identity || by.path { scope.beside(name.id) } else { name })
    }
}
