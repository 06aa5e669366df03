//! Request and response bodies, as far as the guard reads or copies them.

mod buffer;
mod download;
mod upload;

use axum::body::Bytes;
use http_body::{Frame, SizeHint};

pub(super) use self::{
    buffer::{Budget, Buffer, Charge},
    download::{Download, OnEnd, Peeked},
    upload::{Reading, Unread, Upload},
};

type Next = Option<Result<Frame<Bytes>, axum::Error>>;

fn data_of(next: &Next) -> Option<&Bytes> {
    next.as_ref()?.as_ref().ok()?.data_ref()
}

/// The size of a body that has `held` bytes ahead of the `rest`.
fn size_with(held: usize, rest: SizeHint) -> SizeHint {
    let mut hint = SizeHint::new();
    hint.set_lower(rest.lower().saturating_add(held as u64));
    rest.upper().into_iter().for_each(|upper| hint.set_upper(upper.saturating_add(held as u64)));
    hint
}
