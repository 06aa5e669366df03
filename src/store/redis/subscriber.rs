//! The one subscription that wakes all of a store's waiters.

use std::{
    sync::{
        OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use super::{
    Redis,
    connector::{Primary, subscribe, within},
};
use crate::store::StoreError;

/// How long a subscription may be quiet, while someone waits, before it is pinged.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Subscriber {
    started: OnceLock<()>,
    is_listening: AtomicBool,
}

impl Subscriber {
    pub(super) fn listen(&self, store: &Weak<Redis>) -> bool {
        self.started.get_or_init(|| drop(tokio::spawn(run(store.clone()))));
        self.is_listening.load(Ordering::Relaxed)
    }
}

async fn run(store: Weak<Redis>) {
    let mut has_warned = false;
    loop {
        let result = relay(&store).await;
        let Some(strong) = store.upgrade() else { return };
        let was_listening = strong.subscriber.is_listening.swap(false, Ordering::Relaxed);
        // Waiters must switch to polling.
        strong.wakeups.wake_all();
        drop(strong);
        match result {
            Ok(Relayed::Impossible) => return,
            Err(error) if !was_listening && !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(target: "submit_guard", %error, "cannot subscribe, so waiters will poll");
            }
            _ => {}
        }
        sleep(if was_listening { QUIET / 100 } else { QUIET }).await;
        while store.upgrade().is_some_and(|store| store.wakeups.is_empty()) {
            sleep(QUIET / 10).await;
        }
    }
}

enum Relayed {
    UntilItEnded,
    Impossible,
}

async fn relay(store: &Weak<Redis>) -> Result<Relayed, StoreError> {
    let Some(server) = store.upgrade().map(|store| store.any_server()) else {
        return Ok(Relayed::Impossible);
    };
    let Some(Primary { info, .. }) = server.locator.locate().await? else {
        return Ok(Relayed::Impossible);
    };
    let (context, address) = (&server.context, info.addr().clone());
    let deadline = context.settings.connect_timeout;
    let subscription =
        within(deadline, &address, subscribe(info, &[&context.keys.channel])).await?;
    let (mut sink, mut messages) = subscription.split();
    if let Some(store) = store.upgrade() {
        store.subscriber.is_listening.store(true, Ordering::Relaxed);
        // A release may have gone unheard just before this.
        store.wakeups.wake_all();
    }
    loop {
        let message = timeout(QUIET, messages.next()).await;
        let Some(store) = store.upgrade() else { return Ok(Relayed::Impossible) };
        match message {
            Ok(Some(message)) => {
                let keys = str::from_utf8(message.get_payload_bytes()).unwrap_or_default();
                keys.split(' ')
                    .filter_map(|key| context.keys.parse(key))
                    .for_each(|lock| store.wakeups.wake(lock));
            }
            Ok(None) => return Ok(Relayed::UntilItEnded),
            Err(_) if server.locator.has_left(Some(&address)) => return Ok(Relayed::UntilItEnded),
            Err(_) if store.wakeups.is_empty() => {}
            Err(_) => within(deadline, &address, async { Ok(sink.ping::<()>().await?) }).await?,
        }
    }
}
