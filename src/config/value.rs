//! Reads one TOML value as a setting's type. Each error says what is allowed.
//!
//! Numbers and booleans may be quoted, since the environment gives only text.

use std::{path::PathBuf, str::FromStr, time::Duration};

use axum::http::StatusCode;
use toml::Value;

use crate::settings::{Choice, LockBy, SettingError, Source};

pub(super) type Read<T> = Result<T, String>;

fn refuse(value: &Value, allowed: &str) -> String {
    let shown = match value {
        // It may be a misplaced URL, with a password.
        Value::String(text) if text.contains('@') => "this text".into(),
        Value::Array(_) | Value::Table(_) => format!("this {}", value.type_str()),
        value => value.to_string(),
    };
    format!("{shown} is not allowed; use {allowed}")
}

/// As it was written. An error never shows the value.
fn secret(value: &Value) -> Read<String> {
    value.as_str().map(Into::into).ok_or_else(|| "it must be text in quotes".into())
}

pub(super) fn text(value: &Value) -> Read<String> {
    secret(value).map(|text| text.trim().into())
}

/// A secret read from a file into the environment often brings its line end along.
pub(super) fn password(value: &Value) -> Read<String> {
    secret(value).map(|text| text.trim_end_matches(['\r', '\n']).into())
}

pub(super) fn path(value: &Value) -> Read<PathBuf> {
    text(value).map(Into::into)
}

/// A list, or one item in place of a list.
pub(super) fn list<T>(value: &Value, item: impl Fn(&Value) -> Read<T>) -> Read<Vec<T>> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(item).collect()
}

/// A list whose items hold no comma, so that `"POST, PUT"` can only mean two.
pub(super) fn words(value: &Value) -> Read<Vec<String>> {
    let items = list(value, text)?;
    Ok(items.iter().flat_map(|item| item.split(',')).map(|word| word.trim().into()).collect())
}

/// Like [`words`], but a path or a URL may itself hold a comma, so only one before `start` splits.
pub(super) fn items_starting(value: &Value, start: &str) -> Read<Vec<String>> {
    let mut items: Vec<String> = Vec::new();
    for item in list(value, text)? {
        for (index, piece) in item.split(',').enumerate() {
            match items.last_mut().filter(|_| index > 0 && !piece.trim_start().starts_with(start)) {
                Some(last) => last.extend([",", piece]),
                None => items.push(piece.trim_start().into()),
            }
        }
    }
    Ok(items)
}

/// Words, among which `{ all = [...] }` stands for the sources that it lists.
fn entries<T: FromStr<Err = SettingError>>(
    value: &Value,
    all: impl Fn(Vec<Source>) -> Vec<T>,
) -> Read<Vec<T>> {
    let entry = |item: &Value| match item.as_table().map(|table| (table.get("all"), table.len())) {
        None => parsed(item),
        Some((Some(sources), 1)) => match parsed(sources)? {
            sources if sources.is_empty() => Err("all is empty; list the sources".into()),
            sources => Ok(all(sources)),
        },
        Some(_) => Err(refuse(item, "a source, or { all = [\"SOURCE\", \"SOURCE\"] }")),
    };
    Ok(list(value, entry)?.into_iter().flatten().collect())
}

fn parsed<T: FromStr<Err = SettingError>>(value: &Value) -> Read<Vec<T>> {
    let parse = |word: &String| word.parse().map_err(|error: SettingError| error.problem().into());
    words(value)?.iter().map(parse).collect()
}

pub(super) fn lock_by(value: &Value) -> Read<Vec<LockBy>> {
    entries(value, |sources| sources.into_iter().map(LockBy::Source).collect())
}

fn alternatives(value: &Value) -> Read<Vec<Source>> {
    entries(value, |sources| sources.into_iter().reduce(Source::and).into_iter().collect())
}

pub(super) fn source(value: &Value) -> Read<Source> {
    let first_present = alternatives(value)?.into_iter().reduce(Source::or);
    first_present
        .ok_or_else(|| "it is empty; list at least one source, such as cookie:session".into())
}

/// Read as "the first present", a list would drop a refund that shares its payment's reference.
pub(super) fn one_source(value: &Value) -> Read<Source> {
    let sources = alternatives(value)?;
    let labels: Vec<_> = sources.iter().map(|source| &source.alternatives()[0].label).collect();
    match labels.len() {
        0 | 1 => source(value),
        _ => Err(format!(
            "a list would use only the first that is present; for a key made of them all, write \
             {{ all = {labels:?} }}"
        )),
    }
}

pub(super) fn choice<T: Choice>(value: &Value) -> Read<T> {
    let given = value.as_str().unwrap_or_default().trim();
    let found = T::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(given));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let words: Vec<_> = T::WORDS.iter().map(|(word, _)| format!("{word:?}")).collect();
        refuse(value, &words.join(" or "))
    })
}

fn scalar<T>(value: &Value, allowed: &str, parse: impl Fn(&str) -> Option<T>) -> Read<T> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
    parse(&text).ok_or_else(|| refuse(value, allowed))
}

pub(super) fn boolean(value: &Value) -> Read<bool> {
    scalar(value, "true or false", |text| text.to_ascii_lowercase().parse().ok())
}

fn number<T: FromStr>(value: &Value, allowed: &str) -> Read<T> {
    scalar(value, allowed, |text| text.parse().ok())
}

pub(super) fn count(value: &Value) -> Read<usize> {
    number(value, "a whole number from 1")
}

pub(super) fn index(value: &Value) -> Read<u32> {
    number(value, "a whole number from 0")
}

pub(super) fn status(value: &Value) -> Read<StatusCode> {
    number(value, "409 or 429")
}

pub(super) fn duration(value: &Value) -> Read<Duration> {
    scalar(
        value,
        "a number and a unit, such as \"500ms\", \"10s\", \"5m\", \"24h\" or \"4d\"",
        |text| {
            // Lower case, or "5M" would be five months.
            humantime::parse_duration(&text.to_ascii_lowercase()).ok()
        },
    )
}

pub(super) fn size(value: &Value) -> Read<usize> {
    scalar(value, "bytes, or a size such as \"256KiB\" or \"2MiB\"", |text| {
        text.parse::<bytesize::ByteSize>().ok()?.as_u64().try_into().ok()
    })
}
