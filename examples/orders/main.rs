//! A small order app on loopback: `cargo run --example orders [-- redis://127.0.0.1:6379]`.
//!
//! Without a URL it uses the memory store. `PORT` sets the port.

mod shop;

use std::{env, error::Error, time::Duration};

use submit_guard::{MemoryStore, RedisStore};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();
    let guard = match env::args().nth(1) {
        Some(url) => shop::guard(RedisStore::connect(url).await?)?,
        None => shop::guard(MemoryStore::new())?,
    };
    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    let address = listener.local_addr()?;
    println!(
        "Double-click the buttons at http://{address}, or submit twice for a 200 and a 409:\n"
    );
    println!(
        "  for i in 1 2; do curl -s -o /dev/null -w '%{{http_code}}\\n' \
         -X POST -b session=demo http://{address}/orders & done; wait\n"
    );

    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, shop::app(guard.clone())).with_graceful_shutdown(interrupted).await?;
    Ok(guard.shutdown(Duration::from_secs(10)).await?)
}
