//! Text and environment variables, merged into one TOML table.

use std::ffi::OsString;

use toml::{Table, Value};

use super::{ConfigError, sections::ENDPOINTS};
use crate::settings::SettingError;

pub(super) fn parse(text: &str) -> Result<Table, ConfigError> {
    // The parser's own display quotes the line, which may hold a password.
    let table = text.parse().map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        let line = 1 + memchr::memchr_iter(b'\n', before).count();
        let hint = text
            .lines()
            .nth(line - 1)
            .and_then(|line| line.chars().find_map(hint_for))
            .unwrap_or_default();
        ConfigError::Syntax { line, problem: format!("{}{hint}", error.message()) }
    })?;
    Ok(normalise(table, "")?)
}

/// Characters that come with pasted text, and look like ones that TOML allows.
fn hint_for(character: char) -> Option<&'static str> {
    match character {
        '“' | '”' | '‘' | '’' => Some("; use straight quotes"),
        '\u{a0}' | '\u{2000}'..='\u{200d}' | '\u{202f}' | '\u{3000}' => {
            Some("; the line has a non-breaking or invisible space, so type it again")
        }
        _ => None,
    }
}

/// Lets names be typed in any letter case, and with hyphens. `section` is empty or ends in a dot.
pub(super) fn normalise(table: Table, section: &str) -> Result<Table, SettingError> {
    let mut normal = Table::new();
    for (name, value) in table {
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        let setting = format!("{section}{name}");
        if normal.insert(name, normalise_value(value, &setting)?).is_some() {
            return Err(SettingError::new(setting, "it is set twice, in different spellings"));
        }
    }
    Ok(normal)
}

fn normalise_value(value: Value, setting: &str) -> Result<Value, SettingError> {
    Ok(match value {
        Value::Table(table) => Value::Table(normalise(table, &format!("{setting}."))?),
        Value::Array(items) => Value::Array(
            items
                .into_iter()
                .map(|item| normalise_value(item, setting))
                .collect::<Result<_, _>>()?,
        ),
        other => other,
    })
}

pub(super) fn apply_environment(
    document: &mut Table,
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<(), SettingError> {
    let mut has_endpoint = false;
    for (variable, text) in variables {
        let variable = variable.to_string_lossy().to_ascii_lowercase().replace("__", "_");
        let Some((section @ ("store" | "guard"), name)) =
            variable.strip_prefix("submit_guard_").and_then(|rest| rest.split_once('_'))
        else {
            continue;
        };
        let setting = format!("{section}.{name}");
        let refuse =
            |problem| SettingError::new(&setting, format!("its environment variable {problem}"));
        let text = text.into_string().map_err(|_| refuse("is not UTF-8"))?;
        let value = match text.trim_start().starts_with(['[', '{']) && name != "password" {
            true => text.trim().parse().map_err(|_| refuse("is not a TOML list or table"))?,
            false => Value::String(text),
        };
        // If the section is not a table, reading it reports that.
        if let Value::Table(table) = document.entry(section).or_insert(Table::new().into()) {
            if section == "store"
                && ENDPOINTS.contains(&name)
                && !std::mem::replace(&mut has_endpoint, true)
            {
                table.retain(|name, _| !ENDPOINTS.contains(&name));
            }
            table.insert(name.into(), normalise_value(value, &setting)?);
        }
    }
    Ok(())
}
