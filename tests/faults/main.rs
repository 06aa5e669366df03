//! Three app processes under load and seeded random faults, and a check of all that they did.
//!
//! `FAULT_SEED` picks the faults, and `FAULT_REQUESTS` the least number of requests for each
//! topology. `scripts/faults` is the long run.

#[path = "../support/mod.rs"]
mod support;

mod app;
mod checker;
mod load;
mod nemesis;

use std::sync::Arc;

use self::{
    app::{Apps, TTL},
    checker::History,
    load::Load,
    nemesis::Topology,
};
use crate::support::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

async fn run(mut topology: Topology) {
    let (seed, least_requests) = (setting("FAULT_SEED", 1), setting("FAULT_REQUESTS", 10_000));
    let mut random = fastrand::Rng::with_seed(seed);
    let mut apps = Apps::start([0, 1, 2].map(|app| topology.store_section(app)));
    let load = Load::start(Arc::clone(&apps.addresses), &mut random);

    // Each pass has every fault once, in a random order.
    let mut injected = 0;
    while injected == 0 || load.requests() < least_requests {
        let mut faults = topology.faults();
        random.shuffle(&mut faults);
        for fault in faults {
            pause(random.u64(200..700)).await;
            topology.inject(fault, &mut apps, &mut random).await;
            injected += 1;
        }
    }
    pause(1000).await;
    let requests = load.stop().await;
    apps.until_idle().await;
    tokio::time::sleep(TTL).await;

    let history = History { runs: apps.runs(), requests, locks_left: topology.locks().await };
    println!("seed {seed}: {injected} faults, {}", history.summary());
    assert_eq!(history.violations(), [""; 0], "seed {seed}");
    let share = |gist| {
        history.requests.iter().filter(|request| request.gist == gist).count() * 100
            / history.requests.len()
    };
    assert!(
        share("200") >= 10 && share("200 replayed") >= 1,
        "too little got through to prove anything"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn single_server() {
    run(Topology::single().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinel() {
    run(Topology::Sentinel(Sentinels::start().await)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster() {
    run(Topology::Cluster(Cluster::start(true).await)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_catches_a_store_that_forgets() {
    let redis = Redis::start().await;
    let apps = Apps::start([0; 3].map(|_| format!("url = {:?}", redis.url())));
    let load = Load::start(Arc::clone(&apps.addresses), &mut fastrand::Rng::with_seed(1));
    while load.requests() < 5000 {
        redis.run("FLUSHALL").await;
    }
    let mut history =
        History { requests: load.stop().await, runs: apps.runs(), locks_left: Vec::new() };
    let reports =
        |history: &History, kind| history.violations().iter().any(|found| found.starts_with(kind));
    assert!(reports(&history, "overlap") && reports(&history, "key ran twice"));

    assert!(!reports(&history, "wrong answer") && !reports(&history, "lock left"));
    history.requests.iter_mut().find(|request| request.gist == "200").unwrap().submission += "x";
    history.locks_left.push("a lock".into());
    assert!(reports(&history, "wrong answer") && reports(&history, "lock left"));
}
