//! The file's names, and which value each of them takes.

use toml::{Table, Value};

use super::{
    Config,
    value::{self, Read},
};
use crate::{
    settings::{Endpoint, Overrides, Route, SettingError, StoreSettings},
    store::RedisOptions,
};

pub(super) const ENDPOINTS: [&str; 3] = ["url", "cluster", "sentinel"];
const STORE_NAMES: [&str; 13] = [
    "url",
    "cluster",
    "sentinel",
    "prefix",
    "timeout",
    "connect_timeout",
    "pool_size",
    "lazy",
    "replica_ack",
    "username",
    "password",
    "database",
    "ca_file",
];

#[derive(Clone, Debug)]
pub(super) enum StoreChoice {
    Memory,
    Redis { options: Box<RedisOptions>, is_lazy: bool },
}

pub(super) fn read(mut document: Table) -> Result<Config, SettingError> {
    let mut section = |name| match document.remove(name) {
        None => Ok(Table::new()),
        Some(Value::Table(table)) => Ok(table),
        Some(_) => Err(SettingError::new(name, format!("write it as a section, under [{name}]"))),
    };
    let (store, guard) = (section("store")?, section("guard")?);
    let routes = document.remove("route");
    if let Some(name) = document.keys().next() {
        let problem = "unknown at the top level; settings go under [store], [guard] or [[route]]";
        return Err(SettingError::new(name, problem));
    }
    let routes = match routes {
        None => Vec::new(),
        Some(Value::Array(routes)) => {
            routes.into_iter().map(read_route).collect::<Result<_, _>>()?
        }
        Some(route) => vec![read_route(route)?],
    };
    let guard = read_overrides(&guard).map_err(|error| error.within("guard"))?;
    Ok(Config { store: read_store(&store)?, guard, routes })
}

fn unknown(allowed: &[&str]) -> String {
    format!("unknown setting; this section takes {}", allowed.join(", "))
}

fn read_route(route: Value) -> Result<Route, SettingError> {
    let Value::Table(mut table) = route else {
        return Err(SettingError::new("route", "write each as a section, under [[route]]"));
    };
    let path = table.remove("path").ok_or("each [[route]] needs one, such as \"/checkout\"".into());
    let path = path
        .and_then(|path| value::text(&path))
        .map_err(|why| SettingError::new("route.path", why))?;
    let mut route = Route::new(path);
    route.overrides = read_overrides(&table).map_err(|error| error.within(&route.section()))?;
    Ok(route)
}

fn read_overrides(table: &Table) -> Result<Overrides, SettingError> {
    let mut overrides = Overrides::default();
    for (name, value) in table {
        set_override(&mut overrides, name, value).map_err(|why| SettingError::new(name, why))?;
    }
    Ok(overrides)
}

fn set_override(to: &mut Overrides, name: &str, value: &Value) -> Read<()> {
    match name {
        "mode" => to.mode = Some(value::choice(value)?),
        "identity" => to.identity = Some(value::source(value)?),
        "methods" => to.methods = Some(value::words(value)?),
        "exclude" => to.exclude = value::items_starting(value, "/")?,
        "lock_by" => to.lock_by = Some(value::parsed(value)?),
        "ttl" => to.ttl = Some(value::duration(value)?),
        "status" => to.status = Some(value::number(value, "409 or 429")?),
        "anonymous" => to.anonymous = Some(value::choice(value)?),
        "on_store_error" => to.on_store_error = Some(value::choice(value)?),
        "on_disconnect" => to.on_disconnect = Some(value::choice(value)?),
        "finish_timeout" => to.finish_timeout = Some(value::duration(value)?),
        "on_duplicate" => to.on_duplicate = Some(value::choice(value)?),
        "max_wait" => to.max_wait = Some(value::duration(value)?),
        "remember" => to.remember = Some(value::duration(value)?),
        "idempotency_key" => to.idempotency_key = Some(value::choice(value)?),
        "idempotency_from" => to.idempotency_from = Some(value::source(value)?),
        "retention" => to.retention = Some(value::duration(value)?),
        "retry_failed" => to.retry_failed = Some(value::boolean(value)?),
        "fingerprint" => to.fingerprint = Some(value::choice(value)?),
        "max_request_body" => to.max_request_body = Some(value::size(value)?),
        "max_stored_response" => to.max_stored_response = Some(value::size(value)?),
        "max_waiters" => to.max_waiters = Some(value::number(value, "a whole number from 1")?),
        "max_buffered" => to.max_buffered = Some(value::size(value)?),
        _ => return Err(unknown(Overrides::NAMES)),
    }
    Ok(())
}

fn read_store(table: &Table) -> Result<StoreChoice, SettingError> {
    let (mut endpoints, mut settings, mut is_lazy) = (Vec::new(), StoreSettings::default(), false);
    let mut set = |name: &str, value: &Value| -> Read<()> {
        match name {
            "url" => endpoints.push(Endpoint::Url(value::text(value)?)),
            "cluster" => endpoints.push(Endpoint::Cluster(value::items_starting(value, "redis")?)),
            "sentinel" => endpoints.push(read_sentinel(value)?),
            "prefix" => settings.prefix = value::text(value)?,
            "timeout" => settings.timeout = value::duration(value)?,
            "connect_timeout" => settings.connect_timeout = value::duration(value)?,
            "pool_size" => {
                settings.pool_size = value::number(value, "a whole number from 1 to 64")?
            }
            "lazy" => is_lazy = value::boolean(value)?,
            "replica_ack" => settings.replica_ack = value::choice(value)?,
            "username" => settings.username = Some(value::text(value)?),
            // A secret read from a file into the environment often brings its line end along.
            "password" => {
                settings.password =
                    Some(value::secret(value)?.trim_end_matches(['\r', '\n']).into())
            }
            "database" => settings.database = Some(value::number(value, "a whole number from 0")?),
            "ca_file" => settings.ca_file = Some(value::text(value)?.into()),
            _ => return Err(unknown(&STORE_NAMES)),
        }
        Ok(())
    };
    for (name, value) in table {
        set(name, value).map_err(|why| SettingError::new(name, why).within("store"))?;
    }
    settings.check()?;
    match (endpoints.pop(), endpoints.is_empty()) {
        (Some(Endpoint::Url(url)), true) if url.eq_ignore_ascii_case("memory") => {
            Ok(StoreChoice::Memory)
        }
        (Some(endpoint), true) => Ok(StoreChoice::Redis {
            options: Box::new(RedisOptions { endpoint, settings }),
            is_lazy,
        }),
        // There is no default: falling back on memory would quietly stop guarding across instances.
        _ => {
            let problem =
                "set exactly one of url, cluster and sentinel; url = \"memory\" needs no Redis";
            Err(SettingError::new("store.url", problem))
        }
    }
}

fn read_sentinel(value: &Value) -> Read<Endpoint> {
    let table = value.as_table().filter(|table| table.len() == 2);
    match table.map(|table| (table.get("master"), table.get("nodes"))) {
        Some((Some(master), Some(nodes))) => Ok(Endpoint::Sentinel {
            master: value::text(master)?,
            nodes: value::items_starting(nodes, "redis")?,
        }),
        _ => {
            let names: Vec<_> = value.as_table().into_iter().flat_map(Table::keys).collect();
            Err(format!(
                "it has {names:?}; write {{ master = \"NAME\", nodes = [\"redis://HOST:26379\"] }}"
            ))
        }
    }
}
