use crate::store::Digest;

/// Equal for requests that are the same submission.
///
/// It is in two parts because release 0.1 knew only the first, and shares a store with this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Likeness {
    /// Stored in locks and at the start of records, where the store can compare it.
    pub(crate) fingerprint: Digest,
    /// Stored as a mark, where that release does not look.
    pub(crate) variant: Option<Digest>,
    /// The fingerprint that it would have given, if that is another.
    pub(crate) former: Option<Digest>,
}

impl Likeness {
    pub(crate) fn mark(&self) -> String {
        self.variant.map_or("v".into(), |variant| format!("v{}", hex::encode(variant)))
    }

    /// A record with no mark goes by its fingerprint alone.
    pub(super) fn matches(&self, fingerprint: Digest, mark: Option<&[u8]>) -> bool {
        match mark {
            Some(mark) => fingerprint == self.fingerprint && mark == self.mark().as_bytes(),
            None => fingerprint == self.fingerprint || Some(fingerprint) == self.former,
        }
    }
}
