//! Faults between the guard and Redis, and one checker of what came of them.

#[path = "../support/mod.rs"]
mod support;

mod app;
mod checker;
mod enumeration;
mod journal;
mod random;
