//! Decides whether a primary's writes need a replica's confirmation.

use std::time::Duration;

use redis::InfoDict;
use tokio::time::Instant;

use crate::settings::ReplicaAck;

/// A primary also loses its replica when that is promoted in its place. So it grants nothing
/// until Sentinel, the Cluster or the address has had this long to say so.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Replicas {
    /// How often the primary at this address has been replaced.
    pub(super) successions: u32,
    setting: ReplicaAck,
    are_expected: bool,
    missing_since: Option<Instant>,
    /// The replication ids of the primary, and of the one that it replaced.
    id: Option<String>,
    deposed_id: Option<String>,
    has_warned: bool,
}

impl Replicas {
    /// The first guess is Sentinel's or the Cluster's. A primary whose replica was promoted a
    /// moment ago says that it has none, and a process that has just started would believe it.
    pub(super) fn new(setting: ReplicaAck, are_listed: bool) -> Self {
        Self { setting, are_expected: are_listed && setting == ReplicaAck::Auto, ..Self::default() }
    }

    pub(super) fn are_watched(&self) -> bool {
        self.setting != ReplicaAck::Off
    }

    pub(super) fn must_confirm(&self) -> bool {
        self.setting == ReplicaAck::Always || self.are_expected
    }

    pub(super) fn are_missing(&self) -> bool {
        self.must_confirm() && self.missing_since.is_some()
    }

    /// Takes in the text of `INFO replication`, or `None` if the server refused it.
    /// Returns whether the server is a primary.
    pub(super) fn observe(&mut self, text: Option<String>) -> bool {
        let Some(text) = text else {
            if self.setting == ReplicaAck::Auto && !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    target: "submit_guard",
                    "Redis refused INFO, so it is unknown whether the primary has replicas; \
                     allow INFO, or set store.replica_ack to \"always\" or \"off\""
                );
            }
            return true;
        };
        if text.contains("role:slave") {
            return false;
        }
        let info = InfoDict::new(&text);
        let last_id = std::mem::replace(&mut self.id, info.get("master_replid"));
        if last_id.is_some() && info.get("master_replid2") == last_id {
            (self.are_expected, self.deposed_id) = (false, last_id);
            self.successions += 1;
        } else if self.deposed_id.take_if(|deposed| Some(&*deposed) == self.id.as_ref()).is_some() {
            // The address has swung back, as it can while DNS caches disagree.
            (self.are_expected, self.missing_since) = (true, None);
        }

        if text.contains("state=online") {
            (self.are_expected, self.missing_since) = (true, None);
        } else if self.missing_since.get_or_insert_with(Instant::now).elapsed() >= GRACE
            && std::mem::take(&mut self.are_expected)
        {
            tracing::warn!(target: "submit_guard", "the primary has no replica left to confirm locks");
        }
        true
    }
}
