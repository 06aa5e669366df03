//! What goes wrong, and where.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::{
    sync::watch,
    task::{JoinHandle, JoinSet},
};

use super::stage::Server;
use crate::support::*;

/// The stores' timeout.
pub(super) const TIMEOUT: u64 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    RequestLost,
    ReplyLost,
    /// The locks that the exchange took also run out.
    ReplyLostForLong,
    /// Within the timeout.
    RequestSlow,
    ReplySlow,
    /// It reaches Redis after everything else has.
    RequestLate,
    /// After the timeout, so never.
    ReplyLate,
    OutOfMemory,
    ScriptsFlushed,
    /// The replica is promoted, and the address moves a little later. The old primary stays up.
    PrimaryReplaced,
}

impl Fault {
    pub(super) const ALL: [Self; 10] = [
        Self::RequestLost,
        Self::ReplyLost,
        Self::ReplyLostForLong,
        Self::RequestSlow,
        Self::ReplySlow,
        Self::RequestLate,
        Self::ReplyLate,
        Self::OutOfMemory,
        Self::ScriptsFlushed,
        Self::PrimaryReplaced,
    ];
}

/// The `nth` thing that happens on an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Point {
    pub(super) instance: usize,
    pub(super) nth: usize,
    pub(super) kind: PointKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PointKind {
    Exchange,
    /// The instance's request is in its handler, or waiting. A fault strikes the next exchange.
    Lull,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Twist {
    pub(super) at: Point,
    pub(super) fault: Option<Fault>,
    /// Whether the instance's client leaves there.
    pub(super) leaves: bool,
}

/// Steps both instances' exchanges, and brings on the twist.
pub(super) struct Director {
    twist: Option<Twist>,
    servers: [Server; 2],
    instances: [Instance; 2],
    was_twisted: AtomicBool,
    is_promoted: AtomicBool,
    /// Lets a late request arrive.
    is_late: watch::Sender<bool>,
    faults: Mutex<JoinSet<()>>,
}

type Mover = Box<dyn Fn(u16) + Send>;

#[derive(Default)]
struct Instance {
    /// With whether a client was there to leave.
    points: Mutex<Vec<(Point, bool)>>,
    armed: Mutex<Option<Fault>>,
    client: Mutex<Option<JoinHandle<()>>>,
    completed: watch::Sender<usize>,
    mover: Mutex<Option<Mover>>,
}

impl Director {
    pub(super) fn new(twist: Option<Twist>, servers: [Server; 2]) -> Arc<Self> {
        let (instances, was_twisted, is_promoted, is_late, faults) = Default::default();
        Arc::new(Self { twist, servers, instances, was_twisted, is_promoted, is_late, faults })
    }

    pub(super) fn direct(
        self: &Arc<Self>,
        instance: usize,
        mut proxy: Stepper,
        tasks: &mut JoinSet<()>,
    ) {
        *self.instances[instance].mover.lock().unwrap() = Some(Box::new(proxy.mover()));
        proxy.step(true);
        let director = Arc::clone(self);
        tasks.spawn(async move {
            let mut passing = JoinSet::new();
            loop {
                let exchange = proxy.next().await;
                director.reach(instance, PointKind::Exchange).await;
                let (fault, director) =
                    (director.instances[instance].armed.lock().unwrap().take(), director.clone());
                let faults = &director.clone().faults;
                let mut faults = faults.lock().unwrap();
                if fault.is_some() { &mut *faults } else { &mut passing }.spawn(async move {
                    match fault {
                        Some(fault) => director.inject(fault, exchange).await,
                        None => exchange.pass().await,
                    }
                    director.instances[instance].completed.send_modify(|count| *count += 1);
                });
            }
        });
    }

    /// Makes `request` the client that can leave this instance.
    pub(super) fn attend(
        &self,
        instance: usize,
        request: impl Future<Output = ()> + Send + 'static,
    ) {
        let mut client = self.instances[instance].client.lock().unwrap();
        *client = Some(tokio::spawn(request));
    }

    pub(super) async fn reach(&self, instance: usize, kind: PointKind) {
        let state = &self.instances[instance];
        let point = {
            let has_client =
                state.client.lock().unwrap().as_ref().is_some_and(|c| !c.is_finished());
            let mut points = state.points.lock().unwrap();
            let nth = points.iter().filter(|(point, _)| point.kind == kind).count();
            points.push((Point { instance, nth, kind }, has_client));
            Point { instance, nth, kind }
        };
        let Some(twist) = self.twist.filter(|twist| twist.at == point) else { return };
        self.was_twisted.store(true, SeqCst);
        *state.armed.lock().unwrap() = twist.fault;
        let client = state.client.lock().unwrap().take_if(|_| twist.leaves);
        if let Some(client) = client {
            client.abort();
            let _ = client.await;
        }
    }

    pub(super) async fn until_exchanges(&self, instance: usize, count: usize) {
        let mut completed = self.instances[instance].completed.subscribe();
        let _ = completed.wait_for(|completed| *completed >= count).await;
    }

    /// Sees the fault to its end, and lets no other begin.
    pub(super) async fn end_fault(&self) {
        self.is_late.send_replace(true);
        let faults = std::mem::take(&mut *self.faults.lock().unwrap());
        faults.join_all().await;
    }

    pub(super) fn primary(&self) -> &Server {
        &self.servers[usize::from(self.is_promoted.load(SeqCst))]
    }

    pub(super) fn points(&self) -> Vec<(Point, bool)> {
        self.instances.iter().flat_map(|instance| instance.points.lock().unwrap().clone()).collect()
    }

    pub(super) fn was_twisted(&self) -> bool {
        self.was_twisted.load(SeqCst)
    }

    async fn inject(&self, fault: Fault, mut exchange: Exchange) {
        let [primary, spare] = &self.servers;
        match fault {
            _ if *self.is_late.borrow() => exchange.pass().await,
            Fault::RequestLost => {}
            Fault::ReplyLost => exchange.execute().await,
            Fault::ReplyLostForLong => {
                let before = primary.locks().await;
                exchange.execute().await;
                for lock in primary.locks().await {
                    if !before.contains(&lock) && exchange.mentions(&lock) {
                        primary.run(&format!("DEL {lock}")).await;
                    }
                }
            }
            Fault::RequestSlow => {
                pause(TIMEOUT / 6).await;
                exchange.pass().await;
            }
            Fault::ReplySlow => {
                exchange.execute().await;
                pause(TIMEOUT / 6).await;
                exchange.deliver().await;
            }
            Fault::RequestLate => {
                exchange.until_abandoned().await;
                let _ = self.is_late.subscribe().wait_for(|is_late| *is_late).await;
                exchange.execute().await;
            }
            Fault::ReplyLate => {
                exchange.execute().await;
                exchange.until_abandoned().await;
            }
            Fault::OutOfMemory => {
                primary.run("CONFIG SET maxmemory 1").await;
                exchange.pass().await;
                pause(TIMEOUT / 3).await;
                primary.run("CONFIG SET maxmemory 0").await;
            }
            Fault::ScriptsFlushed => {
                primary.run("SCRIPT FLUSH").await;
                exchange.pass().await;
            }
            Fault::PrimaryReplaced => {
                spare.run("REPLICAOF NO ONE").await;
                self.is_promoted.store(true, SeqCst);
                tokio::join!(exchange.pass(), pause(TIMEOUT / 2));
                for instance in &self.instances {
                    instance.mover.lock().unwrap().iter().for_each(|mover| mover(spare.port));
                }
            }
        }
    }
}
