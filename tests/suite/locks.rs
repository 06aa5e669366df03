//! The lock API. What it does on every store is in `contract`.

use submit_guard::{
    LockError, Locks, MemoryStore, RedisOptions, Released, RunError, StoreErrorKind,
};
use tokio::{runtime::Handle, time::Instant};

use crate::support::*;

#[path = "../../examples/flash_sale.rs"]
#[expect(dead_code, unreachable_pub, reason = "an example, with a `main` of its own")]
mod flash_sale;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a child process of other tests"]
async fn seller() {
    let [url, buyers, uses_lock] = &child_arguments()[..] else { panic!("three arguments") };
    tell_parent(
        flash_sale::sell(url, "teapot", buyers.parse().unwrap(), uses_lock == "true")
            .await
            .unwrap(),
    );
}

async fn sold_by_three_processes(uses_lock: bool) -> usize {
    let redis = Redis::start().await;
    redis.run(&format!("SET {} 100", flash_sale::stock_key("teapot"))).await;
    // Holds the sellers at their first command, so that they start together.
    redis.run("CLIENT PAUSE 300").await;
    let start =
        |buyers| Process::of_test("locks::seller", &[&redis.url(), buyers, &uses_lock.to_string()]);
    ["334", "333", "333"]
        .map(start)
        .iter_mut()
        .map(|seller| seller.hear().parse::<usize>().unwrap())
        .sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_buyers_get_exactly_a_hundred_items_only_with_the_lock() {
    assert_eq!(sold_by_three_processes(true).await, 100);
    assert!(sold_by_three_processes(false).await > 100);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a child process of other tests"]
async fn fence_taker() {
    let locks = Locks::new(RedisOptions::url(&child_arguments()[0]).connect().await.unwrap());
    tell_parent(locks.run("ledger", |lease| async move { lease.fencing_token() }).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn fencing_tokens_rise_across_processes_and_a_restart_from_one_key() {
    let mut redis = Redis::start().await;
    let locks = Locks::new(redis.store().await);
    let take = async |name: &str| {
        locks.run(name, |lease| async move { lease.fencing_token() }).await.unwrap()
    };
    let mut tokens = vec![take("ledger").await, take("ledger").await];
    tokens.push(Process::of_test("locks::fence_taker", &[&redis.url()]).hear().parse().unwrap());
    redis.restart().await;
    tokens.push(take("ledger").await);
    for name in 0..100 {
        take(&name.to_string()).await;
    }
    let [counter] = &redis.keys("*}:f*").await[..] else { panic!("one counter serves all names") };

    // As if the server's clock had been set back.
    let ahead = tokens[3] + 3_600_000_000;
    redis.run(&format!("SET {counter} {ahead}")).await;
    tokens.extend([ahead, take("ledger").await]);
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

#[tokio::test]
async fn ten_thousand_leases_renew_through_one_task_in_batches() {
    let redis = Redis::start().await;
    let locks = Locks::new(redis.store().await).with_ttl(ms(3000)).unwrap();
    let tasks = Handle::current().metrics().num_alive_tasks();
    let leases = (0..10_000).map(|name| locks.try_lock(name.to_string()));
    let leases = futures_util::future::try_join_all(leases).await.unwrap();
    redis.run("CONFIG RESETSTAT").await;
    pause(4000).await;
    assert!(Handle::current().metrics().num_alive_tasks() <= tasks);
    assert!(leases.iter().all(|lease| !lease.is_lost()));
    let (renewals, calls) = (redis.calls("pexpire").await, redis.calls("evalsha").await);
    assert!(
        (30_000..=60_000).contains(&renewals) && calls < renewals / 100,
        "{renewals} in {calls} calls"
    );

    drop(leases);
    locks.shutdown(ms(5000)).await.unwrap();
    assert_eq!(redis.keys("*:l:*").await.len(), 0);
}

#[tokio::test]
async fn a_lease_dropped_with_its_store_is_still_released() {
    let redis = Redis::start().await;
    let tasks = Handle::current().metrics().num_alive_tasks();
    let lease =
        Locks::new(redis.store().await).with_ttl(ms(600_000)).unwrap().lock("a").await.unwrap();
    std::thread::spawn(move || drop(lease)).join().unwrap();
    eventually("the release arrives", async || redis.keys("*:l:*").await.is_empty()).await;
    eventually("the tasks end", async || Handle::current().metrics().num_alive_tasks() <= tasks)
        .await;
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_neither_contention_nor_a_timeout() {
    let store = MemoryStore::new();
    let locks = Locks::new(store.clone());
    let lease = locks.lock("a").await.unwrap();
    store.set_outage(true);
    for result in
        [locks.try_lock("b").await, locks.lock("b").await, locks.lock_within("b", ms(10)).await]
    {
        assert!(
            matches!(result, Err(LockError::Store(error)) if error.kind() == StoreErrorKind::Unreachable)
        );
    }
    assert!(lease.release().await.is_err());
    assert_eq!(locks.shutdown(ms(50)).await.unwrap_err().operations, 1);
    store.set_outage(false);
    locks.shutdown(ms(0)).await.unwrap();
    assert!(store.is_empty(), "the release took effect when the outage ended");
}

#[tokio::test(start_paused = true)]
async fn run_reports_a_lost_lease_with_the_output_but_not_a_failed_release() {
    let store = MemoryStore::new();
    let locks = Locks::new(store.clone());
    let outage_for = async |millis| {
        let result = locks.run("a", |_| async {
            store.set_outage(true);
            pause(millis).await;
            "the output"
        });
        let result = result.await;
        store.set_outage(false);
        result
    };
    assert_eq!(outage_for(9_990).await, Ok("the output"));
    let lost = outage_for(10_000).await.unwrap_err();
    assert_eq!((&lost, lost.clone().into()), (&RunError::Lost("the output"), LockError::Lost));
}

#[tokio::test(start_paused = true)]
async fn a_forced_release_lets_the_holders_own_process_move_on() {
    let store = MemoryStore::new();
    let (here, there) = (Locks::new(store.clone()), Locks::new(store));
    for (breaker, longest) in [(&here, ms(0)), (&there, ms(3400))] {
        let stuck = here.lock("a").await.unwrap();
        let started = Instant::now();
        let (next, broke) = tokio::join!(biased; here.lock("a"), breaker.force_release("a"));
        assert!(broke.unwrap() && stuck.is_lost() && started.elapsed() <= longest);
        assert_eq!(stuck.clone().release().await.unwrap(), Released::Lost);
        assert_eq!(stuck.release().await.unwrap(), Released::Lost);
        assert_eq!(here.try_lock("a").await.unwrap_err(), LockError::Contended);
        assert_eq!(next.unwrap().release().await.unwrap(), Released::Held);
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_lease_is_renewed_beside_a_long_one() {
    let locks = Locks::new(MemoryStore::new());
    let long = locks.lock("long").await.unwrap();
    pause(10).await;
    let short = locks.clone().with_ttl(ms(30)).unwrap().lock("short").await.unwrap();
    pause(30_000).await;
    assert!(!long.is_lost() && !short.is_lost());
    assert_eq!(locks.with_ttl(ms(9)).unwrap_err().setting(), "ttl");
}

#[tokio::test(start_paused = true)]
async fn three_busy_instances_all_get_turns() {
    let store = MemoryStore::new();
    let turns = std::cell::RefCell::new(Vec::new());
    let instances = [0; 3].map(|_| Locks::new(store.clone()));
    let work = async |instance: usize| {
        while turns.borrow().len() < 300 {
            let _lease = instances[instance].lock("a").await.unwrap();
            turns.borrow_mut().push(instance);
            pause(20).await;
        }
    };
    futures_util::future::join_all((0..9).map(|worker| work(worker % 3))).await;
    for window in turns.borrow().windows(60) {
        assert!((0..3).all(|instance| window.contains(&instance)), "{turns:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn lost_waits_while_the_lease_holds_and_the_renewal_task_ends_with_its_locks() {
    let tasks = Handle::current().metrics().num_alive_tasks();
    let lease = Locks::new(MemoryStore::new()).lock("a").await.unwrap();
    assert!(tokio::time::timeout(ms(60_000), lease.lost()).await.is_err());
    drop(lease);
    pause(1).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), tasks);
}

#[tokio::test]
async fn a_lease_is_not_renewed_just_because_another_is_due() {
    let redis = Redis::start().await;
    let long = Locks::new(redis.store().await).with_ttl(ms(60_000)).unwrap();
    let _leases = (
        long.lock("long").await.unwrap(),
        long.clone().with_ttl(ms(150)).unwrap().lock("short").await.unwrap(),
    );
    pause(500).await;
    assert!(long.holder("long").await.unwrap().unwrap().expires_in <= ms(59_510));
}
