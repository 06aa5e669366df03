//! Derives the names of a request's lock and record. `docs/data-format.md` spells them out.

use percent_encoding::percent_decode;

use super::{
    Incoming, Problem, idempotency_key,
    sources::{Found, Value},
};
use crate::{
    settings::{Anonymous, Fingerprint, IdempotencyKey, Identity, Policy},
    store::{Digest, Hasher, Name},
    submission::{Kind, Reference, Submission},
};

pub(crate) fn describe<'a>(
    request: &Incoming<'a>,
    policy: &'a Policy,
) -> Result<Submission, Problem> {
    let key = policy.honours_keys().then(|| request.find(&policy.idempotency_from)).transpose()?;
    let key = key.flatten().map(idempotency_key::parse).transpose()?;
    if key.is_none() && policy.idempotency_key == IdempotencyKey::Required {
        return Err(Problem::KeyRequired);
    }
    let identity = request.find_filled(&policy.identity)?;
    if identity.is_none() && (key.is_some() || policy.anonymous == Anonymous::Refuse) {
        return Err(Problem::IdentityRequired);
    }
    if identity.is_none() && policy.lock_by.identity {
        return Err(Problem::Anonymous);
    }

    let compared = identity.as_ref().filter(|_| key.is_some() || policy.compares());
    let body_counts = compared.is_some() && policy.fingerprint != Fingerprint::None;
    let locks_by_body = key.is_none() && policy.lock_by.body;
    let body = (body_counts || locks_by_body)
        .then(|| request.body_digest(policy.fingerprint))
        .transpose()?;
    let fingerprint = |identity| request.fingerprint(identity, body.filter(|_| body_counts));
    Ok(match (compared, key) {
        (Some(identity), Some(key)) => Submission {
            lock: keyed_name(identity.label, &identity.value, &key),
            kind: Kind::Keyed { fingerprint: fingerprint(identity) },
        },
        _ => {
            let lock =
                request.lock_name(policy, identity.as_ref(), body.filter(|_| locks_by_body))?;
            let kind = compared.map_or(Kind::Plain, |identity| Kind::Compared {
                record: lock.beside(request.scope("latest", Some(identity), true).id),
                fingerprint: fingerprint(identity),
            });
            Submission { lock, kind }
        }
    })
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
        Self(keyed_name(&source.alternatives()[0].label, value.as_ref(), key.as_bytes()))
    }
}

impl Found<'_> {
    pub(super) fn hash(&self, hasher: &mut Hasher) {
        hasher.part(self.label).part(&self.value);
    }
}

/// An absent value is two empty parts.
fn hash_optional(hasher: &mut Hasher, found: Option<&Found<'_>>) {
    found.unwrap_or(&Found { label: "", value: Value::default(), is_header: false }).hash(hasher);
}

impl<'a> Incoming<'a> {
    pub(super) fn hash_path(&self, hasher: &mut Hasher) {
        let segments = self.uri.path().as_bytes().split(|byte| *byte == b'/').skip(1);
        hasher.count(segments.clone().count());
        for segment in segments {
            hasher.part(Value::from(percent_decode(segment)));
        }
    }

    fn scope(&self, purpose: &str, identity: Option<&Found<'_>>, has_path: bool) -> Name {
        let mut hasher = Hasher::new(purpose);
        hash_optional(&mut hasher, identity);
        if has_path {
            self.hash_path(&mut hasher);
        }
        hasher.name()
    }

    /// The tag comes from the identity and path alone, so that locks for any method or body share
    /// a Cluster slot with the record of that path's latest success.
    fn lock_name(
        &self,
        policy: &'a Policy,
        identity: Option<&Found<'_>>,
        body: Option<Digest>,
    ) -> Result<Name, Problem> {
        let by = &policy.lock_by;
        let scope = self.scope("scope", identity.filter(|_| by.identity), by.path);
        let mut hasher = Hasher::new("lock");
        hasher.part(scope.id).part(if by.method { self.parts.method.as_str() } else { "" });
        if by.query {
            hasher.part("query").part(self.query());
        }
        if let Some(body) = body {
            hasher.part("body").part(body);
        }
        for source in &by.sources {
            hash_optional(&mut hasher, self.find_filled(source)?.as_ref());
        }
        let name = hasher.name();
        Ok(if by.identity || by.path { scope.beside(name.id) } else { name })
    }
}
