//! The config file and the environment, turned into settings, a store and a layer.

mod document;
mod error;
mod sections;
mod value;

use std::{path::Path, str::FromStr};

pub use self::error::ConfigError;
use self::sections::StoreChoice;
use crate::{
    middleware::{Builder, SubmitGuardLayer},
    settings::{Overrides, Route, Rules},
    store::{MemoryStore, backend_of},
};

/// A layer's settings and its store's, from TOML.
///
/// It can also be parsed from a string, or deserialized as part of the app's own config. Only
/// [`Config::load`] looks at the environment.
///
/// ```
/// use submit_guard::{Config, SubmitGuardLayer};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), submit_guard::ConfigError> {
/// let config: Config = r#"
///     store.url = "memory"
///     guard.identity = ["cookie:session"]
/// "#.parse()?;
/// let guard = SubmitGuardLayer::from_config(config).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    store: StoreChoice,
    guard: Overrides,
    routes: Vec<Route>,
}

impl Config {
    /// Reads a file, then lets environment variables override its `[store]` and `[guard]`:
    /// `SUBMIT_GUARD_STORE_PASSWORD` sets `store.password`, `SUBMIT_GUARD_GUARD_TTL` `guard.ttl`.
    ///
    /// # Errors
    /// If the file cannot be read, is not TOML, or has an unknown setting or a bad value.
    /// Settings are checked against each other when the layer is built.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let text = std::fs::read_to_string(path)
            .map_err(|source| ConfigError::Read { path: path.into(), source })?;
        let mut document = document::parse(&text)?;
        document::apply_environment(&mut document, std::env::vars_os())?;
        Ok(sections::read(document)?)
    }

    /// Connects to the store, and carries on as a builder, to add closures or change settings.
    ///
    /// # Errors
    /// If the store's settings are bad, or it cannot be reached and `store.lazy` is not set.
    pub async fn into_builder(self) -> Result<Builder, ConfigError> {
        let store = match self.store {
            StoreChoice::Memory { max_memory } => {
                backend_of(MemoryStore::with_max_memory(max_memory))
            }
            StoreChoice::Redis { options, is_lazy: true } => backend_of(options.connect_lazy()?),
            StoreChoice::Redis { options, is_lazy: false } => backend_of(options.connect().await?),
        };
        Ok(Builder::new(store, self.guard, self.routes))
    }
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Ok(sections::read(document::parse(text)?)?)
    }
}

impl<'de> serde::Deserialize<'de> for Config {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let document = document::normalise(toml::Table::deserialize(deserializer)?, "");
        document.and_then(sections::read).map_err(serde::de::Error::custom)
    }
}

impl SubmitGuardLayer {
    /// Connects to the store that `config` names, and builds the layer.
    ///
    /// # Errors
    /// If the settings do not build, or the store cannot be reached and `store.lazy` is not set.
    pub async fn from_config(config: Config) -> Result<Self, ConfigError> {
        // A mistake in the file matters more than a Redis that is down, so it is reported first.
        Rules::new(&config.guard, &config.routes)?;
        Ok(config.into_builder().await?.build()?)
    }
}
