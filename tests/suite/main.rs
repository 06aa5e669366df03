//! The crate's behaviour through its public interface, by topic.

#[path = "../support/mod.rs"]
mod support;

mod bodies;
mod browser;
mod config;
mod contract;
mod disconnects;
mod docs;
mod format;
mod guard;
mod keys;
mod leases;
mod lines;
mod locks;
mod orders;
mod outages;
mod properties;
mod queue;
mod recipes;
mod refusals;
mod replay;
mod topologies;
mod wiring;
