//! From URLs and settings to what the client needs in order to connect.

use std::time::Duration;

use redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    io::tcp::{TcpSettings, socket2::TcpKeepalive},
};

use crate::settings::{SettingError, StoreSettings};

/// Errors never quote the URL, which may hold a password.
pub(super) fn parse(
    url: &str,
    setting: &str,
    settings: &StoreSettings,
) -> Result<ConnectionInfo, SettingError> {
    let url = url.trim();
    let scheme = url.split(':').next().unwrap_or_default().to_ascii_lowercase();
    let is_tls = matches!(scheme.as_str(), "rediss" | "valkeys");
    if is_tls && cfg!(not(feature = "tls")) {
        return Err(SettingError::new(setting, "rediss:// needs this crate's `tls` feature"));
    }
    if !is_tls && settings.ca_file.is_some() {
        return Err(SettingError::new("store.ca_file", "it does nothing without a rediss:// URL"));
    }
    let info = url.into_connection_info().map_err(|_| {
        let problem = "it is not a Redis URL; use redis://HOST:PORT/DB, rediss://HOST:PORT or \
                       unix:///PATH, and put a password with special characters in store.password";
        SettingError::new(setting, problem)
    })?;
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
    let info =
        info.set_tcp_settings(TcpSettings::default().set_nodelay(true).set_keepalive(keepalive));
    #[cfg(feature = "tls")]
    if is_tls {
        return with_tls(info, settings);
    }
    Ok(info)
}

#[cfg(feature = "tls")]
fn with_tls(
    info: ConnectionInfo,
    settings: &StoreSettings,
) -> Result<ConnectionInfo, SettingError> {
    // The client needs a process-wide provider. This does nothing if the app has chosen one.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let Some(path) = &settings.ca_file else { return Ok(info) };
    let refuse = |cause: &dyn std::fmt::Display| {
        SettingError::new("store.ca_file", format!("cannot use {}: {cause}", path.display()))
    };
    let pem = std::fs::read(path).map_err(|error| refuse(&error))?;
    if memchr::memmem::find(&pem, b"-----BEGIN CERTIFICATE-----").is_none() {
        return Err(refuse(&"it holds no PEM certificate"));
    }
    let certificates = redis::TlsCertificates { client_tls: None, root_cert: Some(pem) };
    let client =
        redis::Client::build_with_tls(info, certificates).map_err(|error| refuse(&error))?;
    Ok(client.get_connection_info().clone())
}

/// Lets the separate settings override what the URL said.
pub(super) fn with_login(info: ConnectionInfo, settings: &StoreSettings) -> ConnectionInfo {
    let mut login = info.redis_settings().clone();
    if let Some(username) = &settings.username {
        login = login.set_username(username);
    }
    if let Some(password) = &settings.password {
        login = login.set_password(password);
    }
    if let Some(database) = settings.database {
        login = login.set_db(database.into());
    }
    info.set_redis_settings(login)
}

/// `template`'s login and TLS settings, aimed at a server that it has pointed to. A Cluster node
/// leaves out the host to mean its own.
pub(crate) fn aim(template: &ConnectionInfo, to_host: &str, to_port: u16) -> ConnectionInfo {
    let mut address = template.addr().clone();
    match &mut address {
        ConnectionAddr::Tcp(_, port) | ConnectionAddr::TcpTls { port, .. }
            if to_host.is_empty() =>
        {
            *port = to_port;
        }
        ConnectionAddr::TcpTls { host, port, .. } => (*host, *port) = (to_host.into(), to_port),
        address => *address = ConnectionAddr::Tcp(to_host.into(), to_port),
    }
    template.clone().set_addr(address)
}
