//! What the tests stand on: real servers on free loopback ports, a proxy that misbehaves on
//! demand, and the means to put a race in a chosen order.
//!
//! Everything here panics, naming the cause, rather than returning an error.

mod certificates;
pub mod checker;
mod database;
mod deployment;
mod logs;
#[cfg(doctest)]
mod manual;
mod pgbouncer;
pub mod process;
mod proxy;
pub mod race;
mod redis_server;
mod resp;
mod route;
mod sql;
mod wait;

pub use certificates::Certificates;
pub use database::{MariaDb, Postgres, SqliteFile};
pub use deployment::{Deployment, DeploymentBuilder, Endpoint, SERVICE, Topology};
pub use logs::Logs;
pub use pgbouncer::PgBouncer;
pub use proxy::{Links, Proxy};
pub use redis_server::{Binary, Redis, RedisBuilder};
pub use resp::Request;
pub use route::{Route, Traffic};
pub use sql::Sql;
pub use wait::{Gate, PATIENCE, eventually, within};

/// `prefix` with a suffix that no other call in this process returns.
pub fn unique(prefix: &str) -> String {
    use std::sync::atomic::{AtomicU64, Ordering};
    static NEXT: AtomicU64 = AtomicU64::new(0);
    // A fixed width, so that no name is the start of another.
    format!("{prefix}_{:05}", NEXT.fetch_add(1, Ordering::Relaxed))
}
