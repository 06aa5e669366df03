//! Decides whether a primary's writes need a replica's confirmation.

use std::{
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use redis::ConnectionAddr;
use tokio::time::Instant;

use super::connector::Link;
use crate::settings::ReplicaAck;

/// A primary also loses its replica when that is promoted in its place. So it grants nothing
/// until Sentinel or the Cluster has had this long to say so.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Primary,
    Replica,
}

pub(super) struct Replicas {
    setting: ReplicaAck,
    address: Mutex<Option<ConnectionAddr>>,
    are_expected: AtomicBool,
    missing_since: Mutex<Option<Instant>>,
    cannot_tell: Once,
}

impl Replicas {
    pub(super) fn new(setting: ReplicaAck) -> Self {
        let (address, are_expected, missing_since) = Default::default();
        Self { setting, address, are_expected, missing_since, cannot_tell: Once::new() }
    }

    pub(super) fn is_automatic(&self) -> bool {
        self.setting == ReplicaAck::Auto
    }

    pub(super) fn must_confirm(&self) -> bool {
        self.setting == ReplicaAck::Always || self.are_expected.load(Ordering::Relaxed)
    }

    /// Starts afresh if `link` leads to another server than the last did.
    ///
    /// The first guess is Sentinel's or the Cluster's. A primary whose replica was promoted a
    /// moment ago says that it has none, and a process that has just started would believe it.
    pub(super) fn follow(&self, link: &Link) {
        let mut address = self.address.lock();
        if *address != link.address {
            address.clone_from(&link.address);
            *self.missing_since.lock() = None;
            self.are_expected.store(link.has_replica && self.is_automatic(), Ordering::Relaxed);
        }
    }

    /// Takes in the text of `INFO replication`, or `None` if the server refused it.
    pub(super) fn observe(&self, info: Option<String>) -> Role {
        let Some(info) = info else {
            self.cannot_tell.call_once(|| {
                tracing::warn!(
                    target: "submit_guard",
                    "Redis refused INFO, so it is unknown whether the primary has replicas; \
                     allow INFO, or set store.replica_ack to \"always\" or \"off\""
                );
            });
            return Role::Primary;
        };
        if info.contains("role:slave") {
            return Role::Replica;
        }
        let mut missing_since = self.missing_since.lock();
        if info.contains("state=online") {
            *missing_since = None;
            self.are_expected.store(true, Ordering::Relaxed);
        } else if self.must_confirm()
            && missing_since.get_or_insert_with(Instant::now).elapsed() >= GRACE
        {
            tracing::warn!(target: "submit_guard", "the primary has no replica left to confirm locks");
            self.are_expected.store(false, Ordering::Relaxed);
        }
        Role::Primary
    }
}
