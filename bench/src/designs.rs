//! One trivial app behind each design.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{Request, State},
    http::StatusCode,
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::post,
};
use redis::{Script, aio::ConnectionLike, io::tcp::TcpSettings};
use sha2::{Digest, Sha256};
use submit_guard::{Builder, IdempotencyKey, Identity, Store, SubmitGuardLayer};

const TTL: Duration = Duration::from_secs(10);

pub fn unguarded() -> Router {
    let hang = async |request: Request| {
        if request.headers().contains_key("x-hold") {
            std::future::pending::<()>().await;
        }
    };
    let routes = Router::new().route("/orders", post(async || "ok")).route("/held", post(hang));
    routes.route("/echo", post(async |body: Bytes| body)).with_state(())
}

pub fn builder(store: impl Store) -> Builder {
    SubmitGuardLayer::builder(store).identity(Identity::cookie("session"))
}

pub fn guarded(builder: Builder) -> Router {
    unguarded().layer(builder.build().unwrap())
}

pub fn keyed(store: impl Store) -> Router {
    guarded(builder(store).idempotency_key(IdempotencyKey::Required))
}

/// With `TCP_NODELAY`, as the guard's own connections have.
pub fn client(url: &str) -> redis::Client {
    let info = redis::IntoConnectionInfo::into_connection_info(url).unwrap();
    redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true))).unwrap()
}

fn key_of(request: &Request) -> String {
    let hasher = Sha256::new()
        .chain_update(&request.headers()["cookie"])
        .chain_update(request.method().as_str());
    hex::encode(hasher.chain_update(request.uri().path()).finalize())
}

async fn set_nx(redis: &mut impl ConnectionLike, key: &str, token: u64) -> bool {
    let mut set = redis::cmd("SET");
    set.arg(key)
        .arg(token)
        .arg("NX")
        .arg("PX")
        .arg(TTL.as_millis() as u64)
        .query_async(redis)
        .await
        .unwrap()
}

async fn delete_if_held(redis: &mut impl ConnectionLike, key: &str, token: u64) {
    static SCRIPT: std::sync::LazyLock<Script> = std::sync::LazyLock::new(|| {
        Script::new("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end")
    });
    SCRIPT.key(key).arg(token).invoke_async(redis).await.unwrap()
}

fn conflict() -> Response {
    StatusCode::CONFLICT.into_response()
}

pub fn pool_checkout(url: &str) -> Router {
    async fn guard(
        State(pool): State<deadpool_redis::Pool>,
        request: Request,
        next: Next,
    ) -> Response {
        let (key, token) = (key_of(&request), fastrand::u64(..));
        if !set_nx(&mut pool.get().await.unwrap(), &key, token).await {
            return conflict();
        }
        let response = next.run(request).await;
        delete_if_held(&mut pool.get().await.unwrap(), &key, token).await;
        response
    }
    let pool =
        deadpool_redis::Config::from_url(url).create_pool(Some(deadpool_redis::Runtime::Tokio1));
    unguarded().layer(from_fn_with_state(pool.unwrap(), guard))
}

pub async fn multiplexed(url: &str) -> Router {
    async fn guard(
        State(mut redis): State<redis::aio::MultiplexedConnection>,
        request: Request,
        next: Next,
    ) -> Response {
        let (key, token) = (key_of(&request), fastrand::u64(..));
        if !set_nx(&mut redis, &key, token).await {
            return conflict();
        }
        let response = next.run(request).await;
        delete_if_held(&mut redis, &key, token).await;
        response
    }
    unguarded().layer(from_fn_with_state(
        client(url).get_multiplexed_async_connection().await.unwrap(),
        guard,
    ))
}

pub fn rslock(mut manager: rslock::LockManager) -> Router {
    async fn guard(
        State(manager): State<rslock::LockManager>,
        request: Request,
        next: Next,
    ) -> Response {
        let Ok(lock) = manager.lock(key_of(&request).as_bytes(), TTL).await else {
            return conflict();
        };
        let response = next.run(request).await;
        manager.unlock(&lock).await;
        response
    }
    manager.set_retry(1, Duration::from_millis(1));
    unguarded().layer(from_fn_with_state(manager, guard))
}

pub async fn async_redis_lock(url: &str) -> Router {
    async fn guard(
        State(locker): State<async_redis_lock::Locker>,
        request: Request,
        next: Next,
    ) -> Response {
        let options = async_redis_lock::Options::new().timeout(Some(Duration::ZERO)).ttl(TTL);
        let Ok(lock) = locker.acquire_with_options(&options, key_of(&request)).await else {
            return conflict();
        };
        let response = next.run(request).await;
        lock.release().await.unwrap();
        response
    }
    unguarded().layer(from_fn_with_state(
        async_redis_lock::Locker::from_client(client(url)).await.unwrap(),
        guard,
    ))
}

/// Every design that takes a lock. Ours is last.
pub async fn lockers(url: &str) -> Vec<(&'static str, Router)> {
    vec![
        ("deadpool checkout", pool_checkout(url)),
        ("rslock", rslock(rslock::LockManager::from_clients(vec![client(url)]))),
        ("async-redis-lock", async_redis_lock(url).await),
        ("one multiplexed connection", multiplexed(url).await),
        ("submit-guard", guarded(builder(submit_guard::RedisStore::connect(url).await.unwrap()))),
    ]
}

pub async fn idempotent(url: &str) -> Router {
    let store =
        idempotent::valkey::ValkeyStore::with_client(client(url)).try_build().await.unwrap();
    let scope = |parts: &axum::http::request::Parts| {
        Some(parts.headers.get("cookie")?.to_str().ok()?.to_owned())
    };
    unguarded().layer(idempotent::middleware::IdempotencyLayer::new(store).scope(scope))
}

pub async fn axum_idempotent(url: &str) -> Router {
    use fred::prelude::{ClientLike, Config, Pool};
    type Sessions = ruts::store::redis::RedisStore<Pool>;
    let mut builder = fred::prelude::Builder::from_config(Config::from_url(url).unwrap());
    let pool = builder
        .with_connection_config(|config| config.tcp.nodelay = Some(true))
        .build_pool(1)
        .unwrap();
    pool.init().await.unwrap();
    let sessions = Arc::new(Sessions::new(Arc::new(pool)).await.unwrap());
    let options = axum_idempotent::IdempotentOptions::default()
        .use_idempotency_key_header(Some("idempotency-key"), true);
    unguarded()
        .layer(axum_idempotent::IdempotentLayer::<Sessions>::new(
            options.replay_header_name("idempotent-replayed"),
        ))
        .layer(
            ruts::SessionLayer::new(sessions)
                .with_cookie_options(ruts::CookieOptions::build().name("session")),
        )
        .layer(tower_cookies::CookieManagerLayer::new())
}
