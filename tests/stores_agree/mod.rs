//! Seeded sequences of operations on the memory store and on Redis, compared reply by reply.
//!
//! Operations are private, so this is compiled into the crate's own tests. Redis also loses the
//! replies to some, which makes it run them twice.

#[path = "../support/mod.rs"]
mod support;

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::join_all;

use self::support::{Redis, Stepper, ms};
use super::{
    Acquire, Acquired, Backend, Excerpt, Holder, Key, MemoryStore, Name, Op, Payload, Probe,
    Release, Token, Waiting, backend_of,
};
use crate::RedisOptions;

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
enum Step {
    Acquire(Acquire),
    Release(Release),
    Renew(Name, Token),
    Peek(Name, Key),
    Forget(Name, Token),
}

/// Few names and fewer prefixes, so that operations meet.
struct Generator {
    random: Rng,
    seed: u64,
    acquires: Vec<Acquire>,
    /// An attempt ends one way, however often that is sent.
    releases: HashMap<Token, Release>,
}

impl Generator {
    fn name(&mut self) -> Name {
        let id = u128::from(self.seed) << 8 | self.random.u128(..3);
        Name { tag: 7, id: id.to_be_bytes() }
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.random.bool().then(|| make(self))
    }

    fn bytes(&mut self, lengths: &[usize]) -> Bytes {
        let (first, length) = (self.random.u8(..2), *self.random.choice(lengths).unwrap());
        let rest = std::iter::repeat_with(|| self.random.u8(..));
        [first].into_iter().chain(rest).take(length).collect()
    }

    fn acquire(&mut self) -> Acquire {
        let waits = [Waiting::No, Waiting::Listening, Waiting::InTurn, Waiting::Starving];
        let probe = self.maybe(|this| {
            let (record, marker) = (this.name(), this.maybe(|this| (this.bytes(&[40]), HOUR * 5)));
            // A marker goes with an empty prefix, and with no rival.
            let matches = marker.is_none();
            let prefix = this.bytes(&[0, usize::from(matches)]);
            Box::new(Probe {
                record,
                prefix,
                ignore: this.maybe(|this| this.bytes(&[1])).filter(|_| this.random.bool()),
                behind: this.maybe(Self::name).filter(|_| matches),
                marker,
            })
        });
        Acquire {
            note: self.bytes(&[0, 16]),
            waiting: self.random.choice(waits).unwrap(),
            is_fenced: self.random.bool(),
            share: self.maybe(|_| HOUR * 2),
            probe,
            ..Acquire::new(self.name(), HOUR)
        }
    }

    fn recent(&mut self) -> Acquire {
        let newest = self.acquires.len();
        self.acquires[self.random.usize(newest.saturating_sub(4)..newest)].clone()
    }

    fn release(&mut self) -> Release {
        let (mut release, second) = (self.recent().undo(), self.recent());
        let is_other = second.lock != release.key.name();
        if let Some(settle) = release.settle.as_deref_mut().filter(|_| self.random.u8(..4) > 0) {
            let whole = self.bytes(&[30, 30, 511, 512, 513, 4095, 4096, 70_000]);
            settle.payload = Some(Payload { whole, fallback: self.bytes(&[24]) });
            settle.keep = self.maybe(|_| HOUR * 3);
            settle.second_lock = self.maybe(|_| (second.lock, second.token)).filter(|_| is_other);
        }
        self.releases.entry(release.token).or_insert(release).clone()
    }

    fn step(&mut self) -> Step {
        match if self.acquires.is_empty() { 0 } else { self.random.u8(..16) } {
            0..4 => {
                let acquire = self.acquire();
                self.acquires.push(acquire.clone());
                Step::Acquire(acquire)
            }
            4..6 => match self.recent() {
                ended if self.releases.contains_key(&ended.token) => {
                    Step::Renew(ended.lock, ended.token)
                }
                acquire => Step::Acquire(acquire),
            },
            6..11 => Step::Release(self.release()),
            11 => {
                let Acquire { lock, token, .. } = self.recent();
                Step::Release(Release::plain(Key::Turnstile(lock), token))
            }
            12 => Step::Renew(self.name(), self.recent().token),
            13 => {
                let Acquire { lock, token, .. } = self.recent();
                Step::Peek(lock, Key::answer(lock, token))
            }
            14 => Step::Peek(self.name(), Key::Record(self.name())),
            _ => Step::Forget(self.name(), Token::unique()),
        }
    }
}

/// The reply, less what depends on a clock.
async fn apply(store: &(dyn Backend + 'static), step: Step) -> String {
    let hours = |left: Duration| left.as_secs().div_ceil(3600);
    let holder = |Holder { token, note, fence }| format!("{token:?} {note:?} {}", fence.is_some());
    let digest = |bytes: &[u8]| crc32fast::hash(bytes);
    match step {
        Step::Acquire(acquire) => {
            match store.call(|caller| Op::Acquire(acquire, caller)).await.unwrap() {
                Acquired::Granted { lease, passed_over } => {
                    let start =
                        passed_over.map(|(Excerpt::Whole(bytes) | Excerpt::Start(bytes))| {
                            digest(&bytes[..bytes.len().min(512)])
                        });
                    format!("granted {} {start:?}", lease.fence.is_some())
                }
                Acquired::Busy(busy) => format!("busy {}", holder(busy)),
                Acquired::Found(record) => format!("found {}", digest(&record)),
            }
        }
        Step::Release(release) => {
            format!("released {}", store.call(|caller| Op::Release(release, caller)).await.unwrap())
        }
        Step::Renew(lock, token) => {
            let renewed = store.call(|caller| Op::Renew { lock, token, ttl: HOUR, caller });
            format!("renewed {}", renewed.await.unwrap())
        }
        Step::Peek(lock, record) => {
            let seen = store.call(|caller| Op::Peek { lock, record, caller }).await.unwrap();
            let record = seen.record.map(|(bytes, left)| (digest(&bytes), hours(left)));
            format!(
                "seen {:?} {record:?}",
                seen.holder.map(|(held, left)| (holder(held), hours(left)))
            )
        }
        Step::Forget(name, token) => {
            format!("{:?}", store.call(|caller| Op::Forget { name, token, caller }).await.unwrap())
        }
    }
}

/// Plays one sequence, and returns the kinds of reply that it had.
async fn compare(
    redis: &Arc<dyn Backend>,
    mut proxy: Option<&mut Stepper>,
    seed: u64,
) -> Vec<String> {
    let memory = backend_of(MemoryStore::new());
    let mut generator = Generator {
        random: Rng::with_seed(seed),
        seed,
        acquires: Vec::new(),
        releases: HashMap::new(),
    };
    let (mut kinds, started) = (Vec::new(), std::time::Instant::now());
    for index in 0..60 {
        let step = generator.step();
        let loses_reply = proxy.is_some() && generator.random.u8(..8) == 0;
        let proxy = proxy.as_deref_mut().filter(|_| loses_reply);
        proxy.as_ref().inspect(|proxy| proxy.step(true));
        let lose_reply = async {
            let Some(proxy) = proxy else { return };
            let mut exchange = proxy.next().await;
            proxy.step(false);
            exchange.execute().await;
        };
        let (got, ()) = tokio::join!(apply(&**redis, step.clone()), lose_reply);
        // A repeated release cannot tell that it was the one that freed the lock.
        if loses_reply && matches!(step, Step::Release(_)) {
            apply(&*memory, step.clone()).await;
        }
        let expected = apply(&*memory, step.clone()).await;
        // From here on a turnstile may have run out in one store and not yet in the other.
        if started.elapsed() > Acquire::TURNSTILE_TTL * 4 / 5 {
            break;
        }
        assert_eq!(got, expected, "seed {seed}, step {index}: {:.900}", format!("{step:?}"));
        kinds.push(got.split(' ').next().unwrap().to_owned());
    }
    kinds
}

fn assert_all_kinds_came_up(kinds: &[String]) {
    for kind in
        ["granted", "busy", "found", "released", "renewed", "seen", "Removed", "Absent", "InFlight"]
    {
        assert!(
            kinds.iter().filter(|seen| *seen == kind).count() >= 10,
            "few {kind} in {}",
            kinds.len()
        );
    }
}

#[tokio::test]
async fn in_shared_batches() {
    let redis = Redis::start().await;
    let (store, mut kinds) = (backend_of(redis.store().await), Vec::new());
    for round in 0..50 {
        let sequences = (0..8).map(|lane| compare(&store, None, round * 8 + lane));
        kinds.extend(join_all(sequences).await.concat());
    }
    assert_all_kinds_came_up(&kinds);
}

#[tokio::test]
async fn when_operations_run_twice() {
    let redis = Redis::start().await;
    let mut proxy = Stepper::to(redis.port).await;
    let store =
        backend_of(RedisOptions::url(proxy.url()).timeout(ms(5000)).connect().await.unwrap());
    let mut kinds = Vec::new();
    for seed in 1000..1150 {
        kinds.extend(compare(&store, Some(&mut proxy), seed).await);
    }
    assert_all_kinds_came_up(&kinds);
}
