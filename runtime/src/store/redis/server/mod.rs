//! The connections to one server, and what is known about it.

mod command_connection;
mod dialer;
mod fetches;
mod identity;
mod info;
mod piece_connection;
mod read_queue;
mod read_queues;
mod session;
mod subscription;

pub(crate) use command_connection::WatchedConnection;
pub(crate) use dialer::check_same_server;
pub(crate) use fetches::Fetch;
pub(crate) use identity::Identity;
pub(crate) use info::{Info, Usage};
pub(crate) use piece_connection::MOST_PIECES_IN_FLIGHT;
pub(crate) use read_queue::Fetched;
pub(crate) use read_queues::PendingRead;
pub(crate) use session::{Findings, Session, SlotRules};
pub(crate) use subscription::{Echo, Subscription};
