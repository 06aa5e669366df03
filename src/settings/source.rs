use std::{fmt, str::FromStr, sync::Arc};

use axum::http::{HeaderName, request::Parts};

use super::SettingError;

/// The [`Source`] that tells users apart.
///
/// ```
/// # use submit_guard::Identity;
/// let identity = Identity::cookie("session").or(Identity::header("x-api-key"));
/// ```
pub type Identity = Source;

/// Names a value in a request. Parses from the config file's form, such as `cookie:session`.
///
/// A bad name is reported when the layer is built.
#[derive(Clone)]
pub struct Source {
    /// Never empty. The first that is present in a request wins.
    alternatives: Vec<Alternative>,
}

#[derive(Clone)]
pub(crate) struct Alternative {
    /// The config file's spelling. It is hashed into keys, so it is part of the data format.
    pub(crate) label: String,
    /// Never empty. It is present only if all of them are.
    pub(crate) origins: Vec<Origin>,
}

type Reader = dyn Fn(&Parts) -> Option<Vec<u8>> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Origin {
    Cookie(String),
    Header(HeaderName),
    Query(String),
    Param(String),
    Form(String),
    Json(String),
    Body,
    Peer,
    Fixed(String),
    Custom(Arc<Reader>),
    Invalid(&'static str),
}

/// Headers in which a proxy names the client's address, the most telling first.
pub(crate) const FORWARDING_HEADERS: [&str; 10] = [
    "cf-connecting-ip",
    "true-client-ip",
    "fastly-client-ip",
    "fly-client-ip",
    "cloudfront-viewer-address",
    "x-forwarded-for",
    "forwarded",
    "x-envoy-external-address",
    "x-real-ip",
    "x-client-ip",
];

impl Origin {
    /// Whether it is the client's address, which many users can share.
    pub(super) fn is_address(&self) -> bool {
        match self {
            Self::Header(name) => FORWARDING_HEADERS.contains(&name.as_str()),
            origin => matches!(origin, Self::Peer),
        }
    }
}

impl Source {
    /// The cookie of this name.
    pub fn cookie(name: &str) -> Self {
        if name.contains(|c: char| !c.is_ascii_graphic() || matches!(c, ';' | '=')) {
            let problem = "give the cookie's name alone, in ASCII, as in cookie:session";
            return Self::new(format!("cookie:{name}"), Origin::Invalid(problem));
        }
        Self::named("cookie", name, Origin::Cookie)
    }

    /// The header of this name, in any letter case.
    pub fn header(name: &str) -> Self {
        let invalid = Origin::Invalid("give the header's name alone, as in header:x-api-key");
        let origin = name.parse().map_or(invalid, Origin::Header);
        Self::new(format!("header:{}", name.to_ascii_lowercase()), origin)
    }

    /// The query parameter of this name.
    pub fn query(name: &str) -> Self {
        Self::named("query", name, Origin::Query)
    }

    /// The `{name}` parameter of the [`Route`](crate::Route)'s path.
    pub fn param(name: &str) -> Self {
        Self::named("param", name, Origin::Param)
    }

    /// The field of this name in a URL-encoded or multipart form. The guard reads the body.
    pub fn form(name: &str) -> Self {
        Self::named("form", name, Origin::Form)
    }

    /// The value at a JSON pointer (RFC 6901), such as `/order/id`. The guard reads the body.
    pub fn json(pointer: &str) -> Self {
        if !pointer.starts_with('/') {
            let problem = "a JSON pointer starts with a slash, as in json:/id";
            return Self::new(format!("json:{pointer}"), Origin::Invalid(problem));
        }
        Self::named("json", pointer, Origin::Json)
    }

    /// The request's method, path and body, as the idempotency key of a sender that gives no id.
    pub fn body() -> Self {
        Self::new("body".into(), Origin::Body)
    }

    /// The client's IP address. Serve the app with
    /// `into_make_service_with_connect_info::<SocketAddr>()`.
    pub fn peer() -> Self {
        Self::new("peer".into(), Origin::Peer)
    }

    /// One value for every request, for a route with one caller, such as a webhook.
    pub fn fixed(name: &str) -> Self {
        Self::named("fixed", name, Origin::Fixed)
    }

    /// Whatever `read` finds, such as the user id that the auth layer left in an extension.
    ///
    /// `name` is hashed into keys with the value, so keep it the same between releases.
    ///
    /// ```
    /// # use submit_guard::Identity;
    /// #[derive(Clone)]
    /// struct UserId(u64);
    ///
    /// let identity = Identity::custom("user", |request| {
    ///     request.extensions.get::<UserId>().map(|user| user.0.to_string())
    /// });
    /// ```
    pub fn custom<V: Into<Vec<u8>>>(
        name: &str,
        read: impl Fn(&Parts) -> Option<V> + Send + Sync + 'static,
    ) -> Self {
        Self::named("custom", name, |_| Origin::Custom(Arc::new(move |p| read(p).map(Into::into))))
    }

    /// Falls back on `other` when this source is absent or empty.
    #[must_use]
    pub fn or(mut self, other: Self) -> Self {
        self.alternatives.extend(other.alternatives);
        self
    }

    /// One value made of this and `other`. It is present only where both are, and not empty.
    ///
    /// ```
    /// # use submit_guard::Identity;
    /// let identity = Identity::header("x-tenant").and(Identity::header("x-user"));
    /// ```
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let join = |first: &Alternative, second: &Alternative| Alternative {
            label: format!("{} and {}", first.label, second.label),
            origins: [&first.origins[..], &second.origins].concat(),
        };
        let pairs = |first| other.alternatives.iter().map(move |second| join(first, second));
        Self { alternatives: self.alternatives.iter().flat_map(pairs).collect() }
    }

    fn new(label: String, origin: Origin) -> Self {
        Self { alternatives: vec![Alternative { label, origins: vec![origin] }] }
    }

    fn named(kind: &str, name: &str, origin: impl FnOnce(String) -> Origin) -> Self {
        let origin = match name {
            "" => Origin::Invalid("a name must follow the colon"),
            name => origin(name.into()),
        };
        Self::new(format!("{kind}:{name}"), origin)
    }

    pub(crate) fn alternatives(&self) -> &[Alternative] {
        &self.alternatives
    }

    pub(crate) fn has(&self, wanted: impl Fn(&Origin) -> bool) -> bool {
        self.alternatives.iter().flat_map(|alternative| &alternative.origins).any(wanted)
    }

    /// Checks the source for use in `setting`, under the route `path` if there is one.
    pub(super) fn check(&self, setting: &str, path: Option<&str>) -> Result<(), SettingError> {
        let in_path = |name: &str| {
            let spellings = [format!("{{{name}}}"), format!("{{*{name}}}")];
            path.is_some_and(|path| spellings.iter().any(|param| path.contains(param)))
        };
        for (Alternative { label, origins }, origin) in self
            .alternatives
            .iter()
            .flat_map(|it| it.origins.iter().map(move |origin| (it, origin)))
        {
            let problem = match origin {
                Origin::Invalid(problem) => problem,
                Origin::Fixed(_) if self.alternatives.len() > 1 && origins.len() == 1 => {
                    "a fixed value must stand alone"
                }
                Origin::Body if setting == "identity" => "a body does not say who sent it",
                Origin::Param(name) if !in_path(name) => {
                    "set this in a route whose path has that parameter in braces"
                }
                _ => continue,
            };
            return Err(SettingError::new(setting, format!("{label:?}: {problem}")));
        }
        Ok(())
    }
}

impl FromStr for Source {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let name = name.trim();
        Ok(match kind.trim().to_ascii_lowercase().as_str() {
            "cookie" => Self::cookie(name),
            "header" => Self::header(name),
            "query" => Self::query(name),
            "param" => Self::param(name),
            "form" => Self::form(name),
            "json" => Self::json(name),
            "fixed" => Self::fixed(name),
            "body" if name.is_empty() => Self::body(),
            "peer" if name.is_empty() => Self::peer(),
            _ => {
                let problem = format!(
                    "{text:?} is not a source; use cookie:NAME, header:NAME, query:NAME, \
                     param:NAME, form:NAME, json:/pointer, body, peer or fixed:NAME"
                );
                return Err(SettingError::new("source", problem));
            }
        })
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.alternatives.iter().map(|each| &each.label)).finish()
    }
}

/// One part of what makes two requests rivals.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LockBy {
    /// The user.
    Identity,
    /// The HTTP method.
    Method,
    /// The full, concrete path.
    Path,
    /// The query string.
    Query,
    /// The body, compared as the [`Fingerprint`](crate::Fingerprint) setting says.
    Body,
    /// One value of the request. An absent one counts as empty.
    Source(Source),
}

impl From<Source> for LockBy {
    fn from(source: Source) -> Self {
        Self::Source(source)
    }
}

impl FromStr for LockBy {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        Ok(match text.trim().to_ascii_lowercase().as_str() {
            "identity" => Self::Identity,
            "method" => Self::Method,
            "path" => Self::Path,
            "query" => Self::Query,
            "body" => Self::Body,
            _ => Self::Source(text.parse().map_err(|error: SettingError| {
                let problem = format!("{}; or identity, method, path or query", error.problem());
                SettingError::new("lock_by", problem)
            })?),
        })
    }
}
