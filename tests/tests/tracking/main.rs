//! `TrackedPool`, on PostgreSQL as a role that is no superuser.
#![cfg(all(feature = "integrations", feature = "servers"))]

mod caches;
mod differential;
mod generate;
mod history;
mod libraries;
mod log;
mod pooler;
mod precision;
mod redis;
mod refusals;
mod support;
mod traps;
mod triggers;
mod writes;
