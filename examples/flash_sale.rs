//! Sells stock that is kept in Redis with a plain read and write, under a lock for each item.
//!
//! `cargo run --example flash_sale -- redis://127.0.0.1:6379` sends 1,000 buyers after 100 teapots.
//! Add `--no-lock` to see it oversell.

use std::{env, error::Error};

use futures_util::future::try_join_all;
use redis::{AsyncCommands, RedisResult, aio::MultiplexedConnection};
use submit_guard::{Locks, RedisStore};

/// The key that holds an item's stock.
pub fn stock_key(item: &str) -> String {
    format!("flash-sale:stock:{item}")
}

/// Without a lock, two buyers can both read the last unit before either writes.
async fn take_one(mut redis: MultiplexedConnection, item: &str) -> RedisResult<bool> {
    let left: i64 = redis.get(stock_key(item)).await?;
    if left > 0 {
        let () = redis.set(stock_key(item), left - 1).await?;
    }
    Ok(left > 0)
}

/// Lets all `buyers` try at once, and returns how many got one.
pub async fn sell(
    url: &str,
    item: &str,
    buyers: usize,
    uses_lock: bool,
) -> Result<usize, Box<dyn Error>> {
    let redis = redis::Client::open(url)?.get_multiplexed_async_connection().await?;
    let locks = Locks::new(RedisStore::connect(url).await?);
    let buy = || async {
        let bought = match uses_lock {
            true => locks.run(item, |_lease| take_one(redis.clone(), item)).await?,
            false => take_one(redis.clone(), item).await,
        };
        Ok::<_, Box<dyn Error>>(usize::from(bought?))
    };
    Ok(try_join_all((0..buyers).map(|_| buy())).await?.into_iter().sum())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = env::args().nth(1).ok_or("usage: flash_sale REDIS_URL [--no-lock]")?;
    let mut redis = redis::Client::open(url.as_str())?.get_multiplexed_async_connection().await?;
    let () = redis.set_ex(stock_key("teapot"), 100, 3600).await?;

    let uses_lock = !env::args().any(|argument| argument == "--no-lock");
    println!("sold {} of 100 teapots", sell(&url, "teapot", 1000, uses_lock).await?);
    Ok(())
}
