//! Several guards on one request, each of which keeps its own promises.

use std::sync::Arc;

use axum::Router;
use submit_guard::{
    Builder, IdempotencyKey, LockBy, MemoryStore, Mode, OnDisconnect, OnDuplicate, OnStoreError,
};
use tokio::task::JoinHandle;

use crate::support::*;

fn stack(outer: Settings, inner: Settings) -> (Router, Arc<Probe>) {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let [outer, inner] =
        [outer, inner].map(|set| set(probe.builder(store.clone())).build().unwrap());
    (probe.router().layer(inner).layer(outer), probe)
}

/// Time is paused, so it has gone as far as it can when this returns.
async fn start(app: &Router, submit: Submit) -> JoinHandle<Answer> {
    let app = app.clone();
    let call = tokio::spawn(async move { submit.call(&app).await });
    pause(1).await;
    call
}

fn keyed(guard: Builder) -> Builder {
    guard.idempotency_key(IdempotencyKey::Required)
}

#[tokio::test(start_paused = true)]
async fn a_buyer_who_leaves_the_inner_queue_never_runs_and_keeps_the_key() {
    for outer in [keyed, |guard| keyed(guard).on_disconnect(OnDisconnect::Cancel)] {
        let (app, probe) =
            stack(outer, |guard| guard.lock_by([LockBy::Path]).on_duplicate(OnDuplicate::Queue));
        let (holder, buy) = (
            start(&app, post("/item", "ann").key("k").held()).await,
            post("/item", "bob").key("k"),
        );
        start(&app, buy.clone()).await.abort();
        pause(1).await;
        probe.open();
        holder.await.unwrap();
        pause(1).await;
        assert_eq!(probe.runs(), 1);
        assert_eq!(buy.call(&app).await.gist(), "200");
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_guard_drops_a_handler_that_the_outer_would_finish() {
    let inners: [(Settings, _); 2] = [
        (|guard| guard.on_disconnect(OnDisconnect::Cancel), "cancelled"),
        (|guard| guard.finish_timeout(ms(50)), "finish_timed_out"),
    ];
    for (inner, event) in inners {
        let ((app, probe), pay) = (stack(keyed, inner), post("/pay", "ann").key("k"));
        start(&app, pay.clone().held()).await.abort();
        pause(60).await;
        assert_eq!((probe.events(event), probe.log().active), (1, 0));
        assert_eq!(pay.call(&app).await.gist(), "409 outcome_unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outer_guard_that_remembers_briefly_spares_the_inner_record() {
    let outers: [Settings; 3] = [
        |guard| guard.remember(ms(200)),
        |guard| guard.remember(ms(200)).lock_by([LockBy::Identity, LockBy::Path]),
        |guard| guard.remember(ms(200)).mode(Mode::Observe),
    ];
    for outer in outers {
        let (app, _) = stack(outer, |guard| guard.remember(ms(60_000)));
        for (delay, gist) in [
            (0, "200"),
            (100, "409 already_submitted"),
            (59_000, "409 already_submitted"),
            (1000, "200"),
        ] {
            pause(delay).await;
            assert_eq!(post("/orders", "ann").call(&app).await.gist(), gist, "after {delay} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_layer_twice_is_not_its_own_rival_in_an_outage() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let guard = probe.builder(store.clone()).on_store_error(OnStoreError::Pass).build().unwrap();
    let app = probe.router().layer(guard.clone()).layer(guard);
    store.set_outage(true);
    let first = start(&app, post("/orders", "ann").held()).await;
    assert_eq!(post("/orders", "ann").call(&app).await.gist(), "409 in_flight");
    probe.open();
    assert_eq!(first.await.unwrap().gist(), "200");
}

#[tokio::test]
async fn stacked_guards_with_the_same_lock_each_apply_their_policy() {
    let (store, probe) = (MemoryStore::new(), Arc::<Probe>::default());
    let outer = probe.builder(store.clone()).build().unwrap();
    let inner = probe.builder(store).on_duplicate(OnDuplicate::Replay).build().unwrap();
    let app = probe.router().layer(inner).layer(outer.clone()).layer(outer);
    for gist in ["200", "200 replayed"] {
        assert_eq!(post("/orders", "ann").call(&app).await.gist(), gist);
    }
}
