//! The read leases in Redis: renewing this instance's, and finding the others'.
//!
//! docs/redis-layout.md has the formats.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use redis::{Cmd, Value};

use super::Shared;
use super::connection::{Connection, Failure, refusal, text};
use super::discovery::MAP_LIFE;
use super::endpoint::Topology;
use super::identity::is_first;
use super::node::Node;
use super::script::Script;
use super::session::Session;
use crate::base::clock::Tick;
use crate::base::config::LONGEST_READ_LEASE;

static RENEW: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("read_leases.lua").into()));

/// Another instance's lease on one cache.
#[derive(Debug, PartialEq)]
pub(super) struct ReadLease {
    /// The number in its heartbeat channel.
    pub(super) pulse: u64,
    pub(super) until: Tick,
    pub(super) filtered: bool,
}

/// What a primary knows of all its read leases.
#[derive(Debug, PartialEq)]
struct Summary {
    longest: Duration,
    /// An epoch, and how long it has lasted at least.
    epoch: u64,
    age: Duration,
}

impl Summary {
    fn read(text: &str) -> Option<Self> {
        let mut words = text.strip_prefix("1 ")?.split(' ');
        let time = |word: &str| word.parse().ok().map(Duration::from_millis);
        let longest = time(words.next()?)?.min(LONGEST_READ_LEASE);
        let epoch = u64::from_str_radix(words.next()?, 16).ok()?;
        Some(Self { longest, epoch, age: time(words.next()?)? })
    }
}

/// Takes in a summary, from Redis or from the message that announces a longer lease.
pub(super) fn learn(shared: &Shared, summary: &str) {
    Summary::read(summary).inspect(|summary| shared.read_leases.expect(summary.longest));
}

/// All of these keys share the slot of the primary's salt.
fn key(shared: &Shared, salt_key: &str, prefix: Option<&str>) -> String {
    let (namespace, tag) = (&shared.namespace, &salt_key[salt_key.rfind('{').unwrap_or(0)..]);
    match prefix.and_then(|prefix| prefix.strip_prefix(namespace)) {
        Some(cache) => format!("{namespace}:!readers{cache}{tag}"),
        None => format!("{namespace}:!readers:{tag}"),
    }
}

/// Finds how long leases are, while the server is still there to tell.
pub(super) async fn look_ahead(
    shared: &Shared,
    connection: &mut Connection,
    salt_key: &str,
) -> Result<(), Failure> {
    let key = key(shared, salt_key, None);
    let summary = connection.ask(redis::cmd("GETRANGE").arg(key).arg(0).arg(-1)).await?;
    learn(shared, text(&summary).unwrap_or_default());
    Ok(())
}

/// Behind an address that hides shards, a write and the look at the leases could change places.
fn are_possible(shared: &Shared, session: &Session) -> bool {
    !session.split.scripts || shared.topology == Topology::Cluster
}

/// A primary that gains a slot may keep its leases there from then on, and instances learn of that
/// one by one. Returns for how long after a new epoch some may still use the former slot, or `None`
/// if this one may be among them.
fn time_to_agree(shared: &Shared, node: &Node, salt_key: &str) -> Option<Duration> {
    if shared.topology != Topology::Cluster {
        return Some(Duration::ZERO);
    }
    let is_recent = Tick(shared.mapped_at.load(SeqCst)).elapsed() < MAP_LIFE;
    // The margin is for clocks, and for the servers to tell each other.
    (is_recent && is_first(shared, node, salt_key)).then_some(MAP_LIFE + MAP_LIFE / 4)
}

/// Returns whether the server has every lease that this instance wants, where writers look.
pub(super) async fn renew(
    shared: &Shared,
    node: &Node,
    session: &Session,
) -> Result<bool, Failure> {
    let wanted = shared.read_leases.wanted.borrow().clone();
    if wanted.is_empty() || !are_possible(shared, session) {
        return Ok(false);
    }
    let (salt_key, (epoch, since)) = (session.identity.lock().salt_key.clone(), node.epoch());
    let is_agreed = time_to_agree(shared, node, &salt_key).is_some_and(|it| it <= since.elapsed());
    let call = |with_source| {
        let mut call = RENEW.call(with_source);
        call.arg(1 + wanted.len()).arg(key(shared, &salt_key, None));
        wanted.keys().for_each(|prefix| _ = call.arg(key(shared, &salt_key, Some(prefix))));
        call.arg(&shared.calls)
            .arg(format!("{:016x}", shared.instance))
            .arg(session.pulse_number());
        call.arg(format!("{epoch:016x}"));
        call.arg(since.elapsed().min(LONGEST_READ_LEASE).as_millis() as u64);
        for (terms, _) in wanted.values() {
            call.arg(terms.length.as_micros().div_ceil(1000) as u64);
            call.arg(if terms.filtered { "f" } else { "-" });
        }
        call
    };
    let mut subscriber = session.subscriber.clone();
    let mut reply = subscriber.ask(&call(false)).await?;
    if matches!(refusal(&reply), Some(("NOSCRIPT", _))) {
        reply = subscriber.ask(&call(true)).await?;
    }
    // The heartbeat that follows deals with a slot that moves.
    if refusal(&reply).is_some_and(|(code, _)| !matches!(code, "ASK" | "MOVED" | "TRYAGAIN")) {
        shared.complain(&node.address.name, &Failure::of_script(&reply));
    }
    Ok(reply == Value::Okay && is_agreed)
}

/// A writer's look at the leases on some caches, which follows its steps in their round trip.
pub(super) struct Look {
    pub(super) command: Cmd,
    prefixes: Vec<String>,
    salt: String,
    epoch: (u64, Tick),
    time_to_agree: Option<Duration>,
}

/// What a look found.
pub(super) struct Found {
    /// By prefix, for the caches that have any.
    pub(super) leases: Vec<(String, Vec<ReadLease>)>,
    /// When those that the server may have lost have run out.
    pub(super) lost_until: Tick,
}

impl Look {
    pub(super) fn new<'a>(
        shared: &Shared,
        (node, session): (&Node, &Session),
        written: impl Iterator<Item = &'a str>,
    ) -> Option<Self> {
        let mut prefixes = Vec::from_iter(written);
        prefixes.dedup();
        prefixes.sort_unstable();
        prefixes.dedup();
        if prefixes.is_empty() || !are_possible(shared, session) {
            return None;
        }
        let (identity, mut command) = (session.identity.lock(), redis::cmd("MGET"));
        command.arg(&identity.salt_key).arg(key(shared, &identity.salt_key, None));
        prefixes.iter().for_each(|it| _ = command.arg(key(shared, &identity.salt_key, Some(it))));
        let prefixes = prefixes.into_iter().map(str::to_owned).collect();
        let time_to_agree = time_to_agree(shared, node, &identity.salt_key);
        Some(Self {
            command,
            prefixes,
            salt: identity.salt.clone(),
            epoch: node.epoch(),
            time_to_agree,
        })
    }

    /// `time` is the server's, from before the look.
    pub(super) fn found(self, shared: &Shared, reply: &Value, time: f64) -> Found {
        let now = Tick::now();
        let texts: Vec<_> = match reply {
            Value::Array(values) => values.iter().map(|it| text(it).unwrap_or_default()).collect(),
            _ => Vec::new(),
        };
        let [salt, summary, records @ ..] = &texts[..] else {
            return Found { leases: Vec::new(), lost_until: now + shared.read_leases.longest() };
        };
        learn(shared, summary);
        let ((epoch, seen), summary) = (self.epoch, Summary::read(summary));
        let began = match summary.filter(|summary| summary.epoch == epoch) {
            _ if *salt != self.salt => now,
            Some(summary) => seen.min(now.earlier_by(summary.age)),
            None => seen,
        };
        let agreed = self.time_to_agree.map_or(now, |time| now.min(began + time));
        let read = |record: &&str| leases(record, shared.instance, (time, now));
        let leases = self.prefixes.into_iter().zip(records.iter().map(read));
        let leases = leases.filter(|(_, leases)| !leases.is_empty()).collect();
        Found { leases, lost_until: agreed + shared.read_leases.longest() }
    }
}

/// Those in `record` that still last at `time`, less the instance's `own`.
fn leases(record: &str, own: u64, (time, now): (f64, Tick)) -> Vec<ReadLease> {
    let lease = |line: &str| {
        let mut words = line.split(' ');
        let mut number = |radix| u64::from_str_radix(words.next()?, radix).ok();
        let (instance, pulse, ends) = (number(16)?, number(16)?, number(10)?);
        let left = Duration::from_micros(ends.checked_sub(time as u64)?);
        let (until, filtered) = (now + left.min(LONGEST_READ_LEASE), words.next()? == "f");
        (instance != own).then_some(ReadLease { pulse, until, filtered })
    };
    record.strip_prefix("1\n").unwrap_or_default().lines().filter_map(lease).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() {
        let record = "1\n0000000000000001 000000000000000a 5000 -\
            \n0000000000000002 000000000000000b 5000 f\
            \n0000000000000003 000000000000000c 1999 -";
        let now = Tick::now();
        let until = now + Duration::from_millis(3);
        assert_eq!(
            leases(record, 1, (2000.0, now)),
            [ReadLease { pulse: 11, until, filtered: true }]
        );

        let (longest, age) = (Duration::from_secs(1), Duration::from_millis(250));
        let summary = Summary { longest, epoch: 255, age };
        assert_eq!(Summary::read("1 1000 00000000000000ff 250"), Some(summary));
    }
}
