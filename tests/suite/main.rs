//! The crate's behaviour through its public interface, by topic.

#[path = "../support/mod.rs"]
mod support;

mod bodies;
mod contract;
mod disconnects;
mod guard;
mod keys;
mod leases;
mod locks;
mod outages;
mod queue;
mod refusals;
mod replay;
mod topologies;
