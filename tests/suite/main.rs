//! The crate's behaviour through its public interface, by topic.

#[path = "../support/mod.rs"]
mod support;

mod bodies;
mod browser;
mod capacity;
mod config;
mod contract;
mod disconnects;
mod docs;
mod format;
mod guard;
mod keys;
mod leases;
mod local_rivals;
mod locks;
mod orders;
mod outages;
mod properties;
mod queue;
mod recipes;
mod refusals;
mod replay;
mod runtimes;
mod stacks;
mod topologies;
mod wiring;
