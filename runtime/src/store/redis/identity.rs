//! Tells whether a server may have gone back in time.

use std::sync::atomic::Ordering::SeqCst;

use redis::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::connection::{Connection, Failure, is_redirection, text};
use super::info::{Info, Usage};
use super::node::Node;
use super::script::Script;
use super::server_clock::Offset;
use super::{Shared, slots};
use crate::base::clock::Tick;

/// What a primary's entries are valid under. Every instance finds the same.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Identity {
    /// The replication id, which a restart or a promotion replaces. `None` if `INFO` lacks it.
    pub(super) history: Option<String>,
    /// A random string in Redis, which an instance replaces when it distrusts the entries.
    pub(super) salt: String,
    pub(super) salt_key: String,
    /// Whether `INFO` is answered.
    pub(super) informs: bool,
    /// Whether a new connection cannot rule out a restart.
    blind: bool,
    /// Its `run_id`, and whether a promotion, which leaves a second id, led to this one.
    process: Option<String>,
    promoted: bool,
}

/// How many slots to try for one that is not being moved. A resharding can move many at once.
const SLOTS_TO_TRY: usize = 64;

/// Names of this kind that `node` can hold. The first is used unless its slot is being moved.
pub(super) fn own_keys(shared: &Shared, node: &Node, kind: &str) -> impl Iterator<Item = String> {
    let map = shared.map.load_full();
    let owned = move |slot| map.owner(slot).is_some_and(|owner| std::ptr::eq(&**owner, node));
    let name = move |tag| format!("{}:!{kind}:{{{tag}}}", shared.namespace);
    slots::hash_tags(owned).take(SLOTS_TO_TRY).map(name)
}

/// Whether an instance with this map would choose `salt_key`, unless a slot is being moved.
pub(super) fn is_first(shared: &Shared, node: &Node, salt_key: &str) -> bool {
    own_keys(shared, node, "salt").next().is_some_and(|first| first == salt_key)
}

/// A script that is run once, where a salt is made. Redis neither saves nor replicates its cache
/// of scripts, so a server that knows this one is the very process in which the salt was made.
fn canary(info: &Info<'_>, salt: &str) -> Script {
    let process = info.get("run_id").unwrap_or_default();
    Script::new(format!("return '{:016x}'", xxh3_64(format!("{process} {salt}").as_bytes())))
}

impl Identity {
    pub(super) fn epoch(&self) -> u64 {
        let history = self.history.as_deref().unwrap_or_default();
        xxh3_64(format!("{history} {}", self.salt).as_bytes())
    }

    fn is_process(&self, other: &Option<String>) -> bool {
        self.process.is_some() && self.process == *other
    }

    /// Whether nothing but the replication id has changed since `known`, as it does for a backup
    /// or a first replica.
    pub(super) fn only_renames(&self, known: &Self) -> bool {
        !self.promoted
            && known.is_process(&self.process)
            && (&self.salt, &self.salt_key) == (&known.salt, &known.salt_key)
    }

    pub(super) fn has_salt(&self) -> bool {
        !self.salt.is_empty()
    }

    pub(super) fn caution(&self) -> Option<String> {
        self.blind.then(|| {
            "`INFO` names neither `master_replid` nor `run_id`, so a restart cannot be ruled out \
             and the caches start cold whenever an instance connects; keep instances running long"
                .into()
        })
    }

    /// Reads the server's identity, with a new salt if its entries cannot be trusted. `known` is
    /// what the subscription has seen so far, and `history` what the address had before.
    pub(super) async fn find(
        shared: &Shared,
        node: &Node,
        connection: &mut Connection,
        history: &mut Option<String>,
        known: Option<&Self>,
    ) -> Result<(Self, Usage, Offset), Failure> {
        let sent = Tick::now();
        let replies = connection.send(redis::pipe().cmd("INFO").cmd("TIME")).await?;
        let info = Info::of(&replies[0]);
        info.check(&shared.topology)?;
        let offset = Offset::of_reply(sent, &replies[1])?;

        let (found, informs) = (info.get("master_replid").map(str::to_owned), !info.is_refused());
        // Such a server is not plain Redis, and may keep its scripts through a restart.
        let blind = found.is_none() && informs && info.get("run_id").is_none();
        let promoted = info.get("master_replid2").is_none_or(|id| id.contains(|c| c != '0'));
        let process = info.get("run_id").map(str::to_owned);
        let is_same = !promoted && known.is_some_and(|known| known.is_process(&process));
        let replaced =
            history.is_some() && *history != found && !is_same && node.written.load(SeqCst);
        let unproven = found.is_none() && known.is_none() && !shared.guest;
        let suspect = node.suspect.load(SeqCst);

        let mut failure = Failure::Refused("this server owns no slot".into());
        for salt_key in own_keys(shared, node, "salt") {
            // Always a new one, so that a flush changes the epoch for every instance.
            let offer = format!("{:016x}", rand::random::<u64>());
            let call = |mode: &str| {
                let mut call = redis::cmd("EVAL");
                call.arg(include_str!("salt.lua")).arg(1).arg(&salt_key).arg(&offer).arg(mode);
                call.arg(&shared.preamble.channel).arg(&shared.preamble.greeting);
                call
            };
            let mut replace = replaced || suspect || unproven && blind;
            if unproven && !replace {
                let salt = connection.ask(&call("read")).await?;
                let canary = canary(&info, text(&salt).unwrap_or_default());
                let reply = connection.ask(canary.call(false).arg(1).arg(&salt_key)).await?;
                replace = !matches!(reply, Value::BulkString(_));
            }
            let mode = match (replace, shared.guest) {
                (true, _) => "replace",
                (false, true) => "read",
                (false, false) => "keep",
            };
            let reply = connection.ask(&call(mode)).await?;
            if let Value::BulkString(salt) = &reply {
                node.suspect.fetch_and(!suspect, SeqCst);
                history.clone_from(&found);
                let salt = String::from_utf8_lossy(salt).into_owned();
                if found.is_none() && salt == offer {
                    connection.ask(canary(&info, &salt).call(true).arg(1).arg(&salt_key)).await?;
                }
                let identity =
                    Self { history: found, salt, salt_key, informs, blind, process, promoted };
                return Ok((identity, info.usage(), offset));
            }
            failure = Failure::of_script(&reply);
            if !is_redirection(&reply) {
                break;
            }
            shared.remap.notify_waiters();
        }
        Err(failure)
    }
}
