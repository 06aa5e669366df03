//! What makes two requests the same submission.

use axum::http::header::HOST;

use super::{Incoming, Problem, lowercase, sources::Found};
use crate::{
    settings::Fingerprint,
    store::{Digest, Hasher},
};

/// Bodies are large, and BLAKE3 gets through them several times faster than SHA-256.
fn content(bytes: &[u8]) -> [u8; 32] {
    blake3::hash(bytes).into()
}

impl Incoming<'_> {
    /// `body` is from [`Self::body_digest`], and is left out under [`Fingerprint::None`].
    pub(super) fn fingerprint(&self, identity: &Found<'_>, body: Option<Digest>) -> Digest {
        let mut hasher = Hasher::new("fingerprint");
        identity.hash(&mut hasher);
        hasher.part(lowercase(self.host())).part(self.parts.method.as_str());
        self.hash_path(&mut hasher);
        if let Some(body) = body {
            hasher.part(self.query()).part(self.media_type()).part(body);
        }
        hasher.digest()
    }

    pub(super) fn body_digest(&self, how: Fingerprint) -> Result<Digest, Problem> {
        if let Some(parts) = self.multipart()? {
            let mut hasher = Hasher::new("multipart");
            for part in parts {
                hasher.part(content(part));
            }
            return Ok(hasher.digest());
        }
        if how == Fingerprint::Json
            && let Some(document) = self.json()?
        {
            return Ok(Hasher::new("json").part(content(&document.canonical()?)).digest());
        }
        Ok(Hasher::new("bytes").part(content(self.body()?)).digest())
    }

    /// Without the port, which differs between instances that are reached directly.
    fn host(&self) -> &[u8] {
        let header = self.parts.headers.get(HOST).map(|host| host.as_bytes());
        let host = self.uri.host().map(str::as_bytes).or(header).unwrap_or_default();
        match host.iter().rposition(|byte| !byte.is_ascii_digit()) {
            Some(colon) if host[colon] == b':' => &host[..colon],
            _ => host,
        }
    }
}
