//! The lock API beside the lock crates: alone, handed between two processes, and fought over.

use std::{
    process::Stdio,
    time::{Duration, SystemTime},
};

use redis::AsyncCommands;
use submit_guard::{Locks, RedisStore};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, stdin},
    process::{Child, ChildStdout, Command},
};

use crate::{
    designs::client,
    load::drive,
    report::{compare, median},
    support::{Redis, pause},
};

const TTL: Duration = Duration::from_secs(10);

#[derive(Clone)]
enum Locker {
    Rslock(rslock::LockManager),
    AsyncRedisLock(Box<(async_redis_lock::Locker, async_redis_lock::Options)>),
    Ours(Locks),
}

impl Locker {
    /// `design` is a crate's name, then optionally its polling interval: `rslock 5 ms`.
    async fn new(url: &str, design: &str) -> Self {
        let mut words = design.split(' ');
        let (name, poll) = (
            words.next(),
            words.next().map(|millis| Duration::from_millis(millis.parse().unwrap())),
        );
        match name {
            Some("rslock") => {
                let mut manager = rslock::LockManager::from_clients(vec![client(url)]);
                poll.inspect(|poll| manager.set_retry(u32::MAX, *poll));
                Self::Rslock(manager)
            }
            Some("async-redis-lock") => {
                let options = async_redis_lock::Options::new().timeout(None);
                let options = poll.into_iter().fold(options, |options, poll| options.retry(poll));
                Self::AsyncRedisLock(Box::new((
                    async_redis_lock::Locker::from_client(client(url)).await.unwrap(),
                    options,
                )))
            }
            _ => Self::Ours(Locks::new(RedisStore::connect(url).await.unwrap())),
        }
    }

    async fn section(&self, name: &str, work: impl Future<Output = ()>) {
        match self {
            Self::Rslock(manager) => {
                let lock = manager.acquire_no_guard(name.as_bytes(), TTL).await.unwrap();
                work.await;
                manager.unlock(&lock).await;
            }
            Self::AsyncRedisLock(locker) => {
                let lock = locker.0.acquire_with_options(&locker.1, name).await.unwrap();
                work.await;
                lock.release().await.unwrap();
            }
            Self::Ours(locks) => locks.run(name, |_| work).await.unwrap(),
        }
    }

    /// Sections a second that eight workers complete on one name.
    async fn fight(&self, url: &str, length: Duration, does_work: bool) -> f64 {
        let redis = client(url).get_multiplexed_async_connection().await.unwrap();
        let shared = std::sync::Arc::new((self.clone(), redis));
        let step = move |_| {
            let shared = shared.clone();
            async move {
                let work = async {
                    if does_work {
                        let mut redis = shared.1.clone();
                        let count: Option<u64> = redis.get("count").await.unwrap();
                        let () = redis.set("count", count.unwrap_or(0) + 1).await.unwrap();
                    }
                };
                shared.0.section("hot", work).await;
            }
        };
        drive(8, length, step).await.total as f64 / length.as_secs_f64()
    }
}

fn micros_now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as f64
}

/// The second process. It answers each line of its input with a number.
pub async fn rival(arguments: &[String]) {
    let (url, locker) = (&arguments[0], Locker::new(&arguments[0], &arguments[1]).await);
    let mut orders = BufReader::new(stdin()).lines();
    while let Some(order) = orders.next_line().await.unwrap() {
        let mut answer = 0.0;
        match order.split_once(' ') {
            Some((millis, does_work)) => {
                answer = locker
                    .fight(url, Duration::from_millis(millis.parse().unwrap()), does_work == "true")
                    .await;
            }
            None => locker.section("baton", async { answer = micros_now() }).await,
        }
        println!("{answer}");
    }
}

struct Rival(Child, Lines<BufReader<ChildStdout>>);

impl Rival {
    async fn start(url: &str, design: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--rival", url, design])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut rival = Self(child, answers);
        rival.order("take").await;
        rival.answer().await;
        rival
    }

    async fn order(&mut self, order: &str) {
        self.0.stdin.as_mut().unwrap().write_all(format!("{order}\n").as_bytes()).await.unwrap();
    }

    async fn answer(&mut self) -> f64 {
        self.1.next_line().await.unwrap().unwrap().parse().unwrap()
    }
}

const AT_DEFAULTS: [&str; 3] = ["rslock", "async-redis-lock", "submit-guard"];

pub async fn uncontended(redis: &Redis) {
    compare(
        "Lock API, uncontended, 256 callers",
        "sections/s",
        &AT_DEFAULTS.map(|name| (name, name)),
        async |design, length| {
            let locker = std::sync::Arc::new(Locker::new(&redis.url(), design).await);
            let step = move |serial: u64| {
                let locker = locker.clone();
                async move { locker.section(&serial.to_string(), async {}).await }
            };
            drive(256, length, step).await.per_second
        },
    )
    .await;
}

pub async fn hand_off(redis: &Redis) {
    compare(
        "Hand-off between two processes",
        "median µs",
        &AT_DEFAULTS.map(|name| (name, name)),
        async |design, _| {
            let (locker, mut rival) =
                (Locker::new(&redis.url(), design).await, Rival::start(&redis.url(), design).await);
            let mut gaps = Vec::new();
            for _ in 0..9 {
                let mut released_at = 0.0;
                let hold = async {
                    rival.order("take").await;
                    pause(fastrand::u64(10..110)).await;
                    released_at = micros_now();
                };
                locker.section("baton", hold).await;
                gaps.push(rival.answer().await - released_at);
            }
            median(gaps)
        },
    )
    .await;
}

pub async fn contended(redis: &Redis) {
    let designs = [
        "rslock 1 ms",
        "rslock 5 ms",
        "rslock 25 ms",
        "async-redis-lock 1 ms",
        "async-redis-lock 5 ms",
        "async-redis-lock 25 ms",
        "submit-guard",
    ];
    for (does_work, section) in [(false, "empty"), (true, "a GET and a SET")] {
        let title = format!("One name, 2 × 8 workers, section: {section}");
        compare(&title, "sections/s", &designs.map(|name| (name, name)), async |design, length| {
            let (locker, mut rival) =
                (Locker::new(&redis.url(), design).await, Rival::start(&redis.url(), design).await);
            rival.order(&format!("{} {does_work}", length.as_millis())).await;
            locker.fight(&redis.url(), length, does_work).await + rival.answer().await
        })
        .await;
    }
}
