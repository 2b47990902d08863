//! Tries what the protocol needs on a new connection, so that nothing starts and then shares nothing.

use std::time::Duration;

use redis::Value;

use super::Shared;
use super::connection::{Connection, Failure, is_cross_slot, is_redirection, refusal};
use super::endpoint::Topology;
use super::identity::own_keys;
use super::node::Node;
use super::script::{self, Guard, Preamble};
use super::session::Echo;
use crate::base::background::within;
use crate::base::key::{Kind, Target};
use crate::store::{Content, Holder, Op, Payload, Step};

/// The probe's message stands for the heartbeat with this number.
pub(super) const FIRST_BEAT: u64 = 1;

/// Which commands must name keys of one slot only.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub(super) scripts: bool,
    pub(super) reads: bool,
}

/// Runs both scripts, which leaves them in the server's cache and no key behind. With an `echo`,
/// also waits for the message that the eviction publishes on `pulse`.
pub(super) async fn run(
    shared: &Shared,
    node: &Node,
    connection: &mut Connection,
    (pulse, echo): (&str, Option<Echo>),
) -> Result<Split, Failure> {
    let preamble =
        Preamble { channel: pulse.into(), greeting: FIRST_BEAT.to_string(), ..shared.preamble };
    let keys = || own_keys(shared, node, "probe");
    let mut tried = Err(Failure::Refused("this server owns no slot".into()));
    for key in keys() {
        let replies = connection.send(&steps(&preamble, &key)).await?;
        let is_sound = |reply: &&Value| match refusal(reply) {
            Some((code, _)) => matches!(code, "OOM" | "NOSCRIPT"),
            None => true,
        };
        let refused = match &replies[0] {
            Value::BulkString(_) => replies.iter().find(|reply| !is_sound(reply)),
            other => Some(other),
        };
        tried = refused.map_or(Ok(()), |reply| Err(Failure::of_script(reply)));
        if !refused.is_some_and(is_redirection) {
            break;
        }
    }
    tried?;
    if let Some(mut echo) = echo {
        let heard = async { echo.wait_for(|heard| *heard != Some(0)).await.is_ok() };
        if within(shared.open_timeout / 2, heard).await.is_none() {
            let why = "a message that a script published did not arrive, and evictions travel that \
                       way; use a server, or a proxy, that passes them on";
            return Err(Failure::Refused(why.into()));
        }
    }
    match shared.topology {
        Topology::Cluster => Ok(Split { scripts: true, reads: true }),
        _ => find_split(connection, &Vec::from_iter(keys().take(3))).await,
    }
}

fn steps(preamble: &Preamble, key: &str) -> redis::Pipeline {
    let (target, nobody) = (Target::named(Kind::Key, key), Holder::default());
    let evict = Op::Release { fence: nobody, put: None, mark: Duration::ZERO };
    let payload = Payload { content: Content::Token(0), life: Duration::ZERO };
    let mut pipeline = redis::pipe();
    for (op, with_source) in
        [(evict, true), (Op::Fill { lease: nobody, payload }, true), (Op::Check, false)]
    {
        let step = Step { target: target.clone(), op };
        pipeline.add_command(script::call(
            preamble,
            &[&step],
            (None, Guard::default()),
            with_source,
        ));
    }
    pipeline
}

/// One address can stand for several shards.
async fn find_split(connection: &mut Connection, keys: &[String]) -> Result<Split, Failure> {
    let mut both = redis::pipe();
    both.cmd("EVAL").arg("return 1").arg(keys.len()).arg(keys).cmd("MGET").arg(keys);
    let replies = connection.send(&both).await?;
    match replies.iter().find(|reply| refusal(reply).is_some() && !is_cross_slot(reply)) {
        Some(reply) => Err(Failure::unexpected(reply)),
        None => {
            Ok(Split { scripts: is_cross_slot(&replies[0]), reads: is_cross_slot(&replies[1]) })
        }
    }
}
