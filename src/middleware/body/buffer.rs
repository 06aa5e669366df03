//! Bytes of bodies in memory, and the budget that the large ones share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::body::Bytes;

use super::Unread;

/// This much of each body is outside the budget, so a small one never depends on it.
const FREE: usize = 64 * 1024;

/// Counts the bytes of all large bodies that a layer holds.
#[derive(Debug, Default)]
pub(in crate::middleware) struct Budget(Arc<AtomicUsize>);

/// A share of the [`Budget`], returned when it is dropped.
#[derive(Default)]
pub(in crate::middleware) struct Charge {
    used: Option<Arc<AtomicUsize>>,
    bytes: usize,
}

impl Charge {
    /// Returns whether a body of `length` bytes fits.
    pub(in crate::middleware) fn cover(
        &mut self,
        length: usize,
        budget: &Budget,
        limit: usize,
    ) -> bool {
        let more = length.saturating_sub(FREE + self.bytes);
        let add = |used: usize| used.checked_add(more).filter(|total| *total <= limit);
        let fits =
            more == 0 || budget.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        if fits && more > 0 {
            self.used.get_or_insert_with(|| Arc::clone(&budget.0));
            self.bytes += more;
        }
        fits
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.as_ref().map(|used| used.fetch_sub(self.bytes, Ordering::Relaxed));
    }
}

/// Most bodies come in one piece, which needs no copy.
#[derive(Default)]
pub(in crate::middleware) struct Buffer {
    first: Bytes,
    joined: Vec<u8>,
    charge: Charge,
}

impl Buffer {
    /// The longest body that a budget of `limit` could ever hold.
    pub(super) fn longest(limit: usize) -> usize {
        limit.saturating_add(FREE)
    }

    pub(super) fn len(&self) -> usize {
        self.first.len() + self.joined.len()
    }

    pub(in crate::middleware) fn push(
        &mut self,
        data: &Bytes,
        max_length: usize,
        (budget, limit): (&Budget, usize),
    ) -> Result<(), Unread> {
        let length = self.len() + data.len();
        if length > max_length {
            return Err(Unread::TooLarge(max_length));
        }
        // Room follows the bytes that have come, not the length that was promised.
        let is_first = length == data.len();
        let room = match self.joined.capacity() {
            _ if is_first => length,
            room if room >= length => room,
            room if length <= FREE => (room * 2).min(FREE).min(max_length).max(length),
            room => (room * 2).min(max_length).max(length),
        };
        if !self.charge.cover(room, budget, limit) {
            return Err(Unread::OverBudget);
        }
        if is_first {
            self.first = data.clone();
        } else {
            self.joined.reserve_exact(room - self.joined.len());
            self.joined.extend_from_slice(&std::mem::take(&mut self.first));
            self.joined.extend_from_slice(data);
        }
        Ok(())
    }

    /// All its bytes. They stay charged until it is dropped.
    pub(in crate::middleware) fn bytes(&mut self) -> &mut Bytes {
        if !self.joined.is_empty() {
            self.first = std::mem::take(&mut self.joined).into();
        }
        &mut self.first
    }
}
