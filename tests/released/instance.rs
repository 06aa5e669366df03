//! An instance on release 0.1, for `tests/suite/upgrade.rs`. `scripts/test` builds it in that tree.

use axum::http::{HeaderMap, StatusCode};
use submit_guard::SubmitGuardLayer;

async fn handle(headers: HeaderMap) -> (StatusCode, &'static str) {
    let number = |name| headers.get(name).map(|value| value.to_str().unwrap().parse().unwrap());
    tokio::time::sleep(std::time::Duration::from_millis(number("x-sleep").unwrap_or(0))).await;
    (StatusCode::from_u16(number("x-answer").unwrap_or(200) as u16).unwrap(), "from 0.1")
}

#[tokio::main]
async fn main() {
    let config = std::env::args().nth(1).unwrap().parse().unwrap();
    let guard = SubmitGuardLayer::from_config(config).await.unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    println!("TELL {}", listener.local_addr().unwrap());
    axum::serve(listener, axum::Router::new().fallback(handle).layer(guard)).await.unwrap();
}
