//! Finds the value that a source names.
//!
//! Values stay bytes throughout. A lossy step to text would make two users' identities one.

use std::{borrow::Cow, net::SocketAddr};

use axum::{extract::ConnectInfo, http::header::COOKIE};
use percent_encoding::percent_decode;

use super::{Incoming, Problem, multipart};
use crate::settings::{Origin, Source};

pub(super) type Value<'a> = Cow<'a, [u8]>;

/// Stands between the different values of a repeated name.
pub(super) const SEPARATOR: u8 = b'\n';

/// A value, and the label of the source that gave it.
pub(super) struct Found<'a> {
    pub(super) label: &'a str,
    pub(super) value: Value<'a>,
    pub(super) is_header: bool,
}

impl<'a> Incoming<'a> {
    /// The first value that is not empty; failing that, an empty one if there is any.
    pub(super) fn find(&self, source: &'a Source) -> Result<Option<Found<'a>>, Problem> {
        let mut found = None;
        for alternative in source.alternatives() {
            if let Some(value) = self.read(&alternative.origin)? {
                let is_empty = value.is_empty();
                let is_header = matches!(alternative.origin, Origin::Header(_));
                found = Some(Found { label: &alternative.label, value, is_header });
                if !is_empty {
                    break;
                }
            }
        }
        Ok(found)
    }

    pub(super) fn find_filled(&self, source: &'a Source) -> Result<Option<Found<'a>>, Problem> {
        Ok(self.find(source)?.filter(|found| !found.value.is_empty()))
    }

    fn read(&self, origin: &'a Origin) -> Result<Option<Value<'a>>, Problem> {
        let headers = &self.parts.headers;
        Ok(match origin {
            Origin::Cookie(name) => {
                let fields = headers.get_all(COOKIE).into_iter();
                join(fields.flat_map(|field| cookies(field.as_bytes(), name.as_bytes())))
            }
            Origin::Header(name) => join(
                headers.get_all(name).into_iter().map(|value| value.as_bytes().trim_ascii().into()),
            ),
            Origin::Query(name) => join(url_encoded(self.query(), name)),
            Origin::Param(name) => self
                .rules
                .param(self.uri.path(), name)
                .map(|value| percent_decode(value.as_bytes()).into()),
            Origin::Form(name) => match self.multipart()? {
                Some(parts) => {
                    join(parts.filter_map(|part| multipart::field(part, name)).map(Cow::from))
                }
                None if *self.media_type() == *b"application/x-www-form-urlencoded" => {
                    join(url_encoded(self.body()?, name))
                }
                None => None,
            },
            Origin::Json(pointer) => self.json()?.and_then(|document| document.find(pointer)),
            Origin::Peer => {
                let peer = self.parts.extensions.get::<ConnectInfo<SocketAddr>>();
                peer.map(|peer| peer.ip().to_canonical().to_string().into_bytes().into())
            }
            Origin::Fixed(name) => Some(name.as_bytes().into()),
            Origin::Custom(read) => read(self.parts).map(Cow::from),
            Origin::Invalid(_) => None,
        })
    }
}

/// Every value of a repeated name counts, since the app may go by the first or by the last.
fn join<'a>(values: impl Iterator<Item = Value<'a>>) -> Option<Value<'a>> {
    let mut last_start = 0;
    values.reduce(|mut all, value| {
        if all.is_empty() {
            return value;
        }
        if !value.is_empty() && all[last_start..] != *value {
            all.to_mut().push(SEPARATOR);
            last_start = all.len();
            all.to_mut().extend_from_slice(&value);
        }
        all
    })
}

/// Like `split`, but as fast on a long piece as `memchr` is.
fn pieces(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(separator, text).chain([text.len()]);
    ends.map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

fn cookies<'a>(field: &'a [u8], name: &[u8]) -> impl Iterator<Item = Value<'a>> {
    pieces(field, b';').filter_map(move |pair| {
        let value =
            pair.trim_ascii().strip_prefix(name)?.trim_ascii().strip_prefix(b"=")?.trim_ascii();
        Some(multipart::unquote(value).into())
    })
}

fn url_encoded<'a>(text: &'a [u8], name: &str) -> impl Iterator<Item = Value<'a>> {
    let decode = |text: &'a [u8]| -> Value<'a> {
        if !text.contains(&b'+') {
            return percent_decode(text).into();
        }
        let spaced: Vec<_> =
            text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
        percent_decode(&spaced).collect()
    };
    pieces(text, b'&').filter_map(move |pair| {
        let (key, value) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
        (decode(key) == name.as_bytes()).then(|| decode(value.get(1..).unwrap_or_default()))
    })
}
