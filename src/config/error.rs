use std::{io, path::PathBuf};

use crate::{settings::SettingError, store::StoreError};

/// Why a [`Config`](crate::Config) could not be loaded or used. No variant shows a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The file could not be read as UTF-8 text.
    #[error("cannot read {}: {source}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The text is not TOML.
    #[error("the config is not valid TOML at line {line}: {problem}")]
    Syntax {
        /// Counted from 1.
        line: usize,
        /// What the parser expected there.
        problem: String,
    },
    /// A setting is unknown, or its value cannot be used.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// The store could not be set up.
    #[error(transparent)]
    Store(#[from] StoreError),
}
