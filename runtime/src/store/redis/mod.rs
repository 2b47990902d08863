//! The store that instances share: one Redis server, a primary found through Sentinel, or a
//! cluster.
//!
//! `discovery` keeps a `map` of the primaries. Each is a `node`, which holds a `session` while it
//! is in use and has passed the `probe`. `writes` sends steps through `steps.lua`, and `reads`
//! fetches what that stored. A write then waits for the `readers` that hold `read_leases`.
//! Everything but the read queues of callers' runtimes runs on the background thread.

mod batch;
mod bus;
mod connection;
mod discovery;
mod endpoint;
mod heartbeat;
mod identity;
mod info;
mod inquiry;
mod jobs;
mod login;
mod map;
mod node;
mod pieces;
mod probe;
mod read_leases;
mod read_queues;
mod readers;
mod reads;
mod record;
mod script;
mod server_clock;
mod session;
mod slots;
mod tap;
mod writes;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use super::{Done, Inquiry, Listener, Liveness, ReadLeases, Step, Store, Stored};
use crate::base::background::{self, Task};
use crate::base::clock::Tick;
use crate::base::config::Options;
use crate::base::error::Error;
use crate::base::key::{Target, escape_name};
use crate::base::telemetry::Throttle;
use crate::base::telemetry::{BusState, ManagerStats};
use connection::Failure;
use endpoint::Address;
pub(crate) use endpoint::{Endpoint, Topology};
use info::Usage;
pub(crate) use login::Login;
use map::Map;
use node::State;
use script::Preamble;
pub(crate) use tap::Tap;

pub(crate) struct RedisStore {
    shared: Arc<Shared>,
    /// Closing this ends every task, once the steps in it have been sent.
    jobs: mpsc::UnboundedSender<batch::Job>,
}

/// What the store's tasks have in common.
struct Shared {
    topology: Topology,
    namespace: String,
    preamble: Preamble,
    /// The channel of roll calls.
    calls: String,
    guest: bool,
    instance: u64,
    inquiries: inquiry::Inquiries,
    fetches: pieces::Fetches,
    timeout: Duration,
    /// For one request that no call waits for.
    slow_timeout: Duration,
    /// For opening a connection, which takes several round trips.
    open_timeout: Duration,
    liveness: Arc<Liveness>,
    read_leases: Arc<ReadLeases>,
    /// When a primary was last lost.
    last_loss: AtomicU64,
    listener: Weak<dyn Listener>,
    map: ArcSwap<Map>,
    /// The task of each node in the map, by its name.
    tasks: Mutex<HashMap<String, Task>>,
    /// Asks for a new map, which `hint` is likely to know.
    remap: Notify,
    hint: Mutex<Option<Address>>,
    /// Tells that a cluster has been asked for its map.
    mapped: Notify,
    /// When the last question that it answered was asked.
    mapped_at: AtomicU64,
    /// How the first attempt to connect ended.
    start: watch::Sender<Option<Result<(), String>>>,
    errors: AtomicU64,
    last_error: Mutex<Option<String>>,
    warnings: Throttle,
    /// The cautions that have been logged.
    cautioned: Mutex<Vec<String>>,
}

impl Shared {
    fn tell(&self, news: impl FnOnce(&dyn Listener)) {
        if let Some(listener) = self.listener.upgrade() {
            news(&*listener);
        }
    }

    /// What a session subscribes to.
    fn channels<'a>(&'a self, pulse: &'a str) -> Vec<&'a str> {
        let calls = (!self.guest).then_some(&*self.calls);
        [&self.preamble.channel, pulse].into_iter().chain(calls).collect()
    }

    fn publish_liveness(&self) {
        let map = self.map.load();
        let all = |time: fn(&node::Node) -> &AtomicU64| {
            map.nodes.iter().map(move |node| (node.place, Tick(time(node).load(Relaxed))))
        };
        self.liveness.update(all(|node| &node.confirmed));
        self.read_leases.renewed.update(all(|node| &node.leased));
    }

    /// Counts and logs a failure, and returns its description.
    fn complain(&self, server: &str, failure: &Failure) -> String {
        let error = format!("{server}: {failure}");
        *self.last_error.lock() = Some(error.clone());
        self.errors.fetch_add(1, Relaxed);
        if self.warnings.allows() {
            tracing::warn!(namespace = self.namespace, error, "a Redis operation failed");
        }
        error
    }

    /// Logs each of a session's cautions once.
    fn caution(&self, session: &session::Session) {
        let mut logged = self.cautioned.lock();
        for caution in session.cautions(self) {
            if !logged.contains(&caution) {
                tracing::warn!(namespace = self.namespace, "{caution}");
                logged.push(caution);
            }
        }
    }

    fn note_start(&self) {
        if self.map.load().is_whole() {
            self.settle_start(Ok(()));
        }
    }

    fn fail_to_start(&self, why: String) {
        self.settle_start(Err(why));
    }

    fn settle_start(&self, result: Result<(), String>) {
        self.start.send_if_modified(|start| start.is_none() && start.replace(result).is_none());
    }
}

impl RedisStore {
    /// Checks the URLs and starts to connect.
    pub(crate) fn start(
        endpoint: &Endpoint,
        options: &Options,
        instance: u64,
        (liveness, read_leases): (Arc<Liveness>, Arc<ReadLeases>),
        listener: Weak<dyn Listener>,
    ) -> Result<Arc<Self>, Error> {
        let seeds = endpoint.seeds()?;
        let namespace = escape_name(&options.namespace, true);
        let database = seeds[0].server.info.redis_settings().db();
        let stretch = |round_trips| {
            let limit = options.timeout.saturating_mul(round_trips);
            limit.clamp(Duration::from_secs(1), Duration::from_secs(10))
        };
        let shared = Arc::new(Shared {
            calls: format!("{namespace}:bus:calls:{database}"),
            guest: endpoint.guest,
            instance,
            inquiries: Default::default(),
            fetches: Default::default(),
            topology: endpoint.topology.clone().unwrap_or(Topology::Single),
            preamble: Preamble {
                channel: format!("{namespace}:bus"),
                greeting: bus::greeting(instance, database),
                lease: options.lease,
            },
            namespace,
            timeout: options.timeout,
            slow_timeout: stretch(1),
            open_timeout: stretch(3),
            liveness,
            read_leases,
            last_loss: Tick::now().0.into(),
            listener,
            map: ArcSwap::default(),
            tasks: Mutex::default(),
            remap: Notify::new(),
            hint: Mutex::default(),
            mapped: Notify::new(),
            mapped_at: AtomicU64::new(0),
            start: watch::Sender::new(None),
            errors: AtomicU64::new(0),
            last_error: Mutex::default(),
            warnings: Throttle::default(),
            cautioned: Mutex::default(),
        });
        let (jobs, queue) = mpsc::unbounded_channel();
        let store = Arc::new(Self { shared: shared.clone(), jobs });
        background::spawn(async move {
            let discovery = async {
                discovery::run(shared.clone(), seeds).await;
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = discovery => {}
                () = jobs::run(&shared, queue) => {}
            }
            shared.tasks.lock().clear();
            for node in &shared.map.swap(Arc::default()).nodes {
                node.state.send_replace(State::Down);
            }
        });
        Ok(store)
    }

    /// Waits until every primary is in use, or the first attempt at that has failed.
    pub(crate) async fn connected(&self) -> Result<(), Error> {
        let mut start = self.shared.start.subscribe();
        // Every attempt has a deadline, so this one is only a backstop.
        let limit = self.shared.open_timeout * 5;
        let settled = async { start.wait_for(Option::is_some).await.ok()?.clone() };
        let result = background::within(limit, settled).await.flatten();
        result.unwrap_or_else(|| Err(Failure::Silent(limit).to_string())).map_err(Error::Redis)
    }

    fn is_cluster(&self) -> bool {
        self.shared.topology == Topology::Cluster
    }
}

impl Store for RedisStore {
    fn submit(&self, steps: Vec<Step>, done: Done) {
        if let Err(mpsc::error::SendError((steps, done))) = self.jobs.send((steps, done)) {
            done(vec![None; steps.len()]);
        }
    }

    fn read(&self, targets: Vec<Target>, entries: usize) -> BoxFuture<'_, Vec<Option<Stored>>> {
        Box::pin(async move {
            let mut found = reads::read(&self.shared, targets).await;
            if found[..entries].iter().any(pieces::is_handle) {
                Box::pin(pieces::assemble(&self.shared, &mut found[..entries])).await;
            }
            found
        })
    }

    fn inquire(&self, targets: Vec<Target>) -> BoxFuture<'_, Inquiry> {
        Box::pin(inquiry::ask(&self.shared, targets))
    }

    fn generations(&self) -> &[u32] {
        if self.is_cluster() { &*slots::GENERATION_TAGS } else { &[0] }
    }

    fn generation_of(&self, key: &Target) -> usize {
        if self.is_cluster() { slots::generation_of(slots::slot(key.name())) } else { 0 }
    }

    fn reaches(&self, target: Option<&Target>) -> bool {
        let map = self.shared.map.load();
        match target {
            Some(target) => map.holder(target.name()).is_some_and(|node| !node.is_down()),
            None => map.nodes.iter().any(|node| !node.is_down()),
        }
    }

    fn answer(&self, call: u64, report: Vec<u8>) -> BoxFuture<'_, ()> {
        let session = self.shared.map.load().nodes.iter().find_map(|node| node.session());
        let mut answer = redis::cmd("PUBLISH");
        answer.arg(bus::answers(&self.shared.calls, call)).arg(report);
        // The command reports an instance whose answer is lost.
        let send = async move { session?.subscriber.clone().ask(&answer).await.ok() };
        Box::pin(async { drop(background::within(self.shared.timeout, send).await) })
    }

    fn report(&self, stats: &mut ManagerStats) {
        let map = self.shared.map.load();
        let sessions: Vec<_> = map.nodes.iter().filter_map(|node| node.session()).collect();
        let sound = sessions.iter().filter(|up| up.is_readable() && up.hears.load(Relaxed)).count();
        stats.bus = match sessions.len() {
            0 => BusState::Disconnected,
            _ if sound == map.nodes.len() => BusState::Connected,
            _ => BusState::Degraded,
        };
        let total = |part: fn(&Usage) -> Option<u64>| {
            let parts = sessions.iter().map(|session| part(&session.usage.lock()));
            parts.sum::<Option<u64>>().filter(|_| !sessions.is_empty())
        };
        stats.redis_used_memory = total(|usage| usage.memory);
        stats.redis_evicted_keys = total(|usage| usage.evicted_keys);
        stats.store_errors = self.shared.errors.load(Relaxed);
        stats.last_store_error = self.shared.last_error.lock().clone();
    }
}
