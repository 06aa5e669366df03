//! What a policy asks of each kind of claim.

use super::outcome::read_answer;
use crate::{
    request::Role,
    settings::{Mode, OnDuplicate, OnStoreError, Policy},
    submission::{Options, Wait},
};

pub(super) fn options(policy: &Policy, role: Role) -> Options {
    let is_guest = role == Role::Guest;
    Options {
        ttl: policy.ttl,
        wait: match () {
            () if policy.mode != Mode::Enforce => Wait::Never,
            () if policy.may_wait() && !is_guest => Wait::UpTo(policy.max_wait),
            () => Wait::Briefly,
        },
        max_waiters: policy.max_waiters,
        survives_outage: policy.on_store_error == OnStoreError::Pass || is_guest,
        replays: policy.on_duplicate == OnDuplicate::Replay,
        remember: policy.remember,
        retention: policy.retention,
        retry_failed: policy.retry_failed,
        read_answer,
    }
}

/// Whether a client that reads its answer slowly would hold up other users.
pub(super) fn is_shared(policy: &Policy, role: Role) -> bool {
    role == Role::Lock && policy.shares_locks()
}

/// Without a key the browser has thrown the first answer away, and needs its cookies. With one,
/// they would lie in the store for a day.
pub(super) fn keeps_cookies(role: Role) -> bool {
    role == Role::Lock
}
