//! Asks Sentinels or a cluster's servers who the primaries are, again and again.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use redis::Value;

use super::Shared;
use super::connection::{Connection, Failure, in_time, refusal, text};
use super::endpoint::{Address, Seed, Topology};
use super::map::UNOWNED;
use super::node::RETRY;
use super::slots::SLOTS;
use crate::base::background::{sleep, within};
use crate::base::clock::Tick;

const POLL: Duration = Duration::from_millis(500);
/// Strict caches do not go by a cluster's map that is older.
pub(super) const MAP_LIFE: Duration = POLL.saturating_mul(2);
/// The least time between two questions, however many redirections ask for one.
const SPACING: Duration = Duration::from_millis(10);
/// After this long without a primary, a Sentinel is believed whatever its epoch: all of them may
/// have been set up anew.
const AMNESIA: Duration = Duration::from_secs(10);

pub(super) async fn run(shared: Arc<Shared>, seeds: Vec<Seed>) {
    match &shared.topology {
        Topology::Single => shared.adopt(vec![seeds[0].server.clone()], Vec::new()),
        Topology::Sentinel { service } => {
            let failures = vec![None; seeds.len()];
            let view = Mutex::new(View { epoch: 0, served: Tick::now(), failures });
            let follow = |(index, seed)| follow_sentinel(&shared, service, seed, index, &view);
            join_all(seeds.iter().enumerate().map(follow)).await;
        }
        Topology::Cluster => follow_cluster(&shared, &seeds).await,
    }
}

/// Runs `question`, then waits until the next one is due.
async fn paced(shared: &Shared, question: impl Future<Output = ()>) {
    let wanted = shared.remap.notified();
    question.await;
    sleep(SPACING).await;
    within(if shared.map.load().is_whole() { POLL } else { RETRY }, wanted).await;
}

/// What the Sentinels have said so far.
struct View {
    epoch: u64,
    served: Tick,
    failures: Vec<Option<String>>,
}

async fn follow_sentinel(
    shared: &Arc<Shared>,
    service: &str,
    seed: &Seed,
    index: usize,
    view: &Mutex<View>,
) {
    let mut connection = None;
    loop {
        let question = async {
            let limit =
                if connection.is_some() { shared.slow_timeout } else { shared.open_timeout };
            let asked = ask_sentinel(&seed.sentinel, service, &mut connection);
            let answer = in_time(limit, asked).await;
            let mut view = view.lock();
            if shared.map.load().is_whole() {
                view.served = Tick::now();
            }
            match answer {
                Ok((epoch, host, port)) => {
                    view.failures[index] = None;
                    if epoch >= view.epoch || view.served.elapsed() > AMNESIA {
                        view.epoch = epoch;
                        shared.adopt(vec![seed.server.sibling(&host, port)], Vec::new());
                    }
                }
                Err(failure) => {
                    let name = format!("Sentinel {}", seed.sentinel.name);
                    view.failures[index] = Some(shared.complain(&name, &failure));
                    if let Some(all) = view.failures.iter().cloned().collect::<Option<Vec<_>>>() {
                        shared.fail_to_start(all.join("; "));
                    }
                }
            }
        };
        paced(shared, question).await;
    }
}

/// The configuration's epoch and the primary's address. Only a sound connection is kept.
async fn ask_sentinel(
    sentinel: &Address,
    service: &str,
    kept: &mut Option<Connection>,
) -> Result<(u64, String, u16), Failure> {
    let mut connection = match kept.take() {
        Some(connection) => connection,
        None => Connection::open(sentinel, drop).await?,
    };
    // In the middle of a failover, `MASTER` gives the new epoch with the old address.
    let mut questions = redis::pipe();
    questions.cmd("SENTINEL").arg("MASTER").arg(service);
    questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service);
    let replies = connection.send(&questions).await?;
    *kept = Some(connection);
    let read = || {
        let [Value::Map(fields), Value::Array(address)] = &replies[..] else { return None };
        let (_, epoch) = fields.iter().find(|(field, _)| text(field) == Some("config-epoch"))?;
        let (host, port) = (text(address.first()?)?, text(address.get(1)?)?);
        Some((text(epoch)?.parse().ok()?, host.to_owned(), port.parse().ok()?))
    };
    read().ok_or_else(|| match refusal(&replies[0]) {
        Some((_, why)) if why.contains("No such master") => {
            Failure::Refused(format!("it monitors no service named {service:?}"))
        }
        Some((_, why)) if why.contains("unknown command") => {
            Failure::Refused("this server is not a Sentinel".into())
        }
        Some(_) => Failure::unexpected(&replies[0]),
        None => Failure::unexpected(&replies[1]),
    })
}

/// A reply to `CLUSTER SLOTS`.
struct Layout {
    primaries: Vec<Address>,
    owners: Vec<u16>,
    replicas: Vec<Address>,
}

async fn follow_cluster(shared: &Arc<Shared>, seeds: &[Seed]) {
    let mut replicas = Vec::new();
    loop {
        let question = async {
            // Any one server's view can be out of date, so they take turns.
            let mut nodes = shared.map.load().nodes.clone();
            nodes.shuffle(&mut rand::rng());
            nodes.sort_by_key(|node| node.session().is_none());
            let mut servers = Vec::from_iter(shared.hint.lock().take());
            servers.extend(nodes.iter().map(|node| node.address.clone()));
            servers.extend(replicas.iter().chain(seeds.iter().map(|seed| &seed.server)).cloned());
            let asked = Tick::now();
            match first_layout(shared, &servers).await {
                Ok(layout) => {
                    replicas = layout.replicas;
                    shared.adopt(layout.primaries, layout.owners);
                    shared.mapped_at.store(asked.0, SeqCst);
                }
                Err(why) => shared.fail_to_start(why),
            }
            shared.mapped.notify_waiters();
        };
        paced(shared, question).await;
    }
}

/// Asks one server after another, without waiting long for any.
async fn first_layout(shared: &Shared, servers: &[Address]) -> Result<Layout, String> {
    let (mut left, mut asked, mut failures) = (servers.iter(), FuturesUnordered::new(), Vec::new());
    loop {
        if let Some(server) = left.next() {
            asked.push(async move {
                let layout = in_time(shared.open_timeout, ask_cluster(shared, server)).await;
                layout.map_err(|failure| shared.complain(&server.name, &failure))
            });
        }
        match within(RETRY, asked.next()).await {
            Some(Some(Ok(layout))) => return Ok(layout),
            Some(Some(Err(why))) => failures.push(why),
            Some(None) => return Err(failures.join("; ")),
            None => {}
        }
    }
}

async fn ask_cluster(shared: &Shared, server: &Address) -> Result<Layout, Failure> {
    let session = shared.map.load().named(&server.name).and_then(|node| node.session());
    let mut connection = match session.filter(|session| !session.is_unsubscribed()) {
        Some(session) => session.subscriber.clone(),
        None => Connection::open(server, drop).await?,
    };
    let reply = connection.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?;
    match read_layout(&reply, server) {
        Some(layout) if layout.primaries.is_empty() => {
            Err(Failure::Refused("the cluster has no slots assigned".into()))
        }
        Some(layout) => Ok(layout),
        None => Err(Failure::unexpected(&reply)),
    }
}

fn read_layout(reply: &Value, asked: &Address) -> Option<Layout> {
    let address = |server: &Value| match server.as_sequence()? {
        [host, Value::Int(port), ..] => {
            Some(asked.sibling(text(host).unwrap_or_default(), u16::try_from(*port).ok()?))
        }
        _ => None,
    };
    let index_in = |known: &mut Vec<Address>, address: Address| {
        known.iter().position(|other| other.name == address.name).unwrap_or_else(|| {
            known.push(address);
            known.len() - 1
        })
    };
    let mut ranges = Vec::new();
    for range in reply.as_sequence()? {
        let [Value::Int(first), Value::Int(last), servers @ ..] = range.as_sequence()? else {
            return None;
        };
        ranges.push((usize::try_from(*first).ok()?, usize::try_from(*last).ok()?, servers));
    }
    // So that equal layouts compare equal, whoever gave them.
    ranges.sort_by_key(|(first, ..)| *first);
    let (mut primaries, mut replicas) = (Vec::new(), Vec::new());
    let mut owners = vec![UNOWNED; SLOTS];
    for (first, last, servers) in ranges {
        let owner = index_in(&mut primaries, address(servers.first()?)?);
        owners.get_mut(first..=last)?.fill(owner as u16);
        for replica in servers[1..].iter().filter_map(address) {
            index_in(&mut replicas, replica);
        }
    }
    Some(Layout { primaries, owners, replicas })
}

/// A cluster's `MOVED` or `ASK`.
#[derive(Clone)]
pub(super) struct Redirect {
    pub(super) to: Address,
    /// The slot is still on its way there, so the command must follow `ASKING`.
    pub(super) asking: bool,
}

impl Shared {
    /// Reads a redirection, and has the map brought up to date if it is for good.
    pub(super) fn redirect(&self, from: &Address, reply: &Value) -> Option<Redirect> {
        let (code @ ("MOVED" | "ASK"), details) = refusal(reply)? else { return None };
        let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
        let to = from.sibling(host, port.parse().ok()?);
        if code == "MOVED" {
            *self.hint.lock() = Some(to.clone());
            self.remap.notify_waiters();
        }
        (self.topology == Topology::Cluster).then_some(Redirect { to, asking: code == "ASK" })
    }
}
