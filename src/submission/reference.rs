use std::{fmt, str::FromStr};

use crate::store::{Name, Token};

/// Names a submission in a refusal, in the log and in the store, without revealing whose it is.
///
/// It prints and parses as `3fa-` and 32 more hex digits. Pass it to
/// [`inspect`](crate::SubmitGuardLayer::inspect) or [`forget`](crate::SubmitGuardLayer::forget).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reference(pub(crate) Name);

/// The text is not a [`Reference`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a reference is 3 hex digits, a hyphen and 32 hex digits")]
#[non_exhaustive]
pub struct InvalidReference;

impl Reference {
    /// For a request that was refused before it had a name in the store.
    pub(crate) fn unique() -> Self {
        Self(Name { tag: 0, id: Token::unique().0 })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [b'-'; 36];
        text[..3].copy_from_slice(&Name::tag_hex(self.0.tag));
        text[4..].copy_from_slice(&self.0.id_hex());
        f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reference({self})")
    }
}

impl FromStr for Reference {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        let (tag, id) = text.trim().split_once('-').ok_or(InvalidReference)?;
        Name::from_hex(tag, id).map(Self).ok_or(InvalidReference)
    }
}
