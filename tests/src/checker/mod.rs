//! The history checker.
//!
//! Several instances, each a process, read and write rows of PostgreSQL through caches while
//! things are broken around them. They record every call. Afterwards the database says which
//! writes committed, and each read is held against the guarantees and their stated limits.

mod clocks;
mod database;
mod history;
mod instance;
mod judge;
mod limits;
mod process;
mod reads;
mod report;
mod run;
mod stalls;
mod subject;
#[cfg(test)]
mod tests;
mod worker;
mod writes;

pub use history::Fault;
pub use instance::serve;
pub use report::{Guarantee, Limit, Report, Stale};
pub use run::{Plan, check};
