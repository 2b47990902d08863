//! Redis in each of its topologies.

mod cluster;
mod sentinel;

use std::time::{Duration, Instant};

use aftercommit::{CacheManager, CacheManagerBuilder};
use serde::{Deserialize, Serialize};

pub use self::sentinel::SERVICE;
use self::sentinel::Sentinel;
use crate::process::Port;
use crate::{Binary, Certificates, PATIENCE, Redis};

/// How the servers are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Topology {
    /// One server.
    Single,
    /// A primary, a replica and a Sentinel.
    Sentinel,
    /// Three primaries, each with a replica if asked for.
    Cluster,
}

/// What a manager is told of a deployment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Endpoint {
    /// The server's URL.
    Single(String),
    /// The Sentinel's URL.
    Sentinel(String),
    /// The primaries' URLs.
    Cluster(Vec<String>),
}

impl Endpoint {
    /// A builder that points here.
    pub fn builder(&self) -> CacheManagerBuilder {
        let builder = CacheManager::builder();
        match self {
            Self::Single(url) => builder.redis(url),
            Self::Sentinel(url) => builder.sentinel(SERVICE, [url]),
            Self::Cluster(urls) => builder.cluster(urls),
        }
    }
}

/// The settings of a [`Deployment`].
#[derive(Clone, Copy, Debug)]
pub struct DeploymentBuilder {
    topology: Topology,
    binary: Binary,
    tls: bool,
    cluster_replicas: bool,
}

impl DeploymentBuilder {
    /// Chooses the program.
    pub fn binary(self, binary: Binary) -> Self {
        Self { binary, ..self }
    }

    /// Makes clients use TLS, with a certificate.
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Gives a cluster's primaries a replica each, so that they can fail over.
    pub fn with_replicas(self) -> Self {
        Self { cluster_replicas: true, ..self }
    }

    /// Starts the servers and waits until they have found each other.
    pub fn start(self) -> Deployment {
        let certificates = self.tls.then(Certificates::generate);
        let node = || Node::start(self, certificates.as_ref());
        let (shards, replicated) = match self.topology {
            Topology::Single => (1, false),
            Topology::Sentinel => (1, true),
            Topology::Cluster => (3, self.cluster_replicas),
        };
        let shard = |_| Shard { primary: node(), replica: replicated.then(node) };
        let shards: Vec<_> = (0..shards).map(shard).collect();
        let sentinel = (self.topology == Topology::Sentinel)
            .then(|| Sentinel::start(self.binary, &shards[0], certificates.as_ref()));
        if self.topology == Topology::Cluster {
            cluster::form(&shards);
        }
        Deployment { topology: self.topology, shards, sentinel, certificates }
    }
}

#[derive(Debug)]
struct Node {
    redis: Redis,
    tls_port: Option<Port>,
    bus_port: Port,
}

impl Node {
    fn start(settings: DeploymentBuilder, certificates: Option<&Certificates>) -> Self {
        let (tls_port, bus_port) = (certificates.map(|_| Port::reserve()), Port::reserve());
        let mut redis = Redis::builder().binary(settings.binary);
        redis = redis.args(["--repl-diskless-sync-delay", "0"]);
        if let (Some(certificates), Some(port)) = (certificates, &tls_port) {
            redis = redis.args(certificates.server_args(port.number()));
            redis = redis.args(["--tls-replication", "yes", "--tls-cluster", "yes"]);
        }
        if settings.topology == Topology::Cluster {
            redis = redis.args(cluster::SETTINGS.split_whitespace());
            redis = redis.args(["--cluster-port".to_owned(), bus_port.number().to_string()]);
        }
        Self { redis: redis.start(), tls_port, bus_port }
    }

    /// The port that clients and other servers use.
    fn port(&self) -> u16 {
        self.tls_port.as_ref().map_or(self.redis.port(), Port::number)
    }

    fn says(&self, command: &[&str], text: &str) -> bool {
        self.redis.try_command::<String>(command).is_ok_and(|reply| reply.contains(text))
    }

    fn wait_until_in_step(&self) {
        let in_step = || self.says(&["INFO", "replication"], "master_link_status:up");
        wait_until("the replica is in step", in_step);
    }
}

#[derive(Debug)]
struct Shard {
    primary: Node,
    replica: Option<Node>,
}

impl Shard {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        [&self.primary].into_iter().chain(&self.replica)
    }

    fn replica(&self) -> &Node {
        self.replica.as_ref().expect("a deployment with replicas")
    }
}

/// Servers of the test's own, stopped on drop. They fail over only when told to, so that a busy
/// machine adds no faults of its own. The methods block.
#[derive(Debug)]
pub struct Deployment {
    topology: Topology,
    sentinel: Option<Sentinel>,
    shards: Vec<Shard>,
    certificates: Option<Certificates>,
}

impl Deployment {
    /// Starts one with the usual settings.
    pub fn start(topology: Topology) -> Self {
        Self::builder(topology).start()
    }

    /// For one with other settings.
    pub fn builder(topology: Topology) -> DeploymentBuilder {
        DeploymentBuilder { topology, binary: Binary::System, tls: false, cluster_replicas: false }
    }

    /// How to reach it on `host`: 127.0.0.1, or that of a [`Route`](crate::Route).
    pub fn endpoint(&self, host: &str) -> Endpoint {
        let scheme = if self.certificates.is_some() { "rediss" } else { "redis" };
        let url = |port| format!("{scheme}://{host}:{port}");
        let mut primaries = self.shards.iter().map(|shard| url(shard.primary.port()));
        match &self.sentinel {
            Some(sentinel) => Endpoint::Sentinel(url(sentinel.port())),
            None if self.topology == Topology::Cluster => Endpoint::Cluster(primaries.collect()),
            None => Endpoint::Single(primaries.next().expect("one shard")),
        }
    }

    /// A builder that points here, with the certificates if there are any.
    pub fn manager(&self) -> CacheManagerBuilder {
        let builder = self.endpoint("127.0.0.1").builder();
        let Some(certificates) = &self.certificates else { return builder };
        builder
            .tls_root_certificate(certificates.pem("ca.crt"))
            .tls_client_certificate(certificates.pem("client.crt"), certificates.pem("client.key"))
    }

    /// Its certificates, if it uses TLS.
    pub fn certificates(&self) -> &Certificates {
        self.certificates.as_ref().expect("a deployment with TLS")
    }

    /// Every port that a client may need.
    pub fn ports(&self) -> Vec<u16> {
        self.nodes().map(Node::port).chain(self.sentinel.as_ref().map(Sentinel::port)).collect()
    }

    /// The Sentinel's port.
    pub fn sentinel_port(&self) -> u16 {
        self.sentinel.as_ref().expect("a deployment with a Sentinel").port()
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.shards.iter().flat_map(Shard::nodes)
    }

    /// Every server that holds data.
    pub fn servers(&self) -> impl Iterator<Item = &Redis> {
        self.nodes().map(|node| &node.redis)
    }

    /// How many primaries there are.
    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    /// The present primary of a shard.
    pub fn primary(&self, shard: usize) -> &Redis {
        &self.shards[shard].primary.redis
    }

    /// The present replica of a shard.
    pub fn replica(&self, shard: usize) -> &Redis {
        &self.shards[shard].replica().redis
    }

    /// Kills a shard's primary.
    pub fn kill(&mut self, shard: usize) {
        self.shards[shard].primary.redis.kill();
    }

    /// Starts a shard's primary again from its snapshot, and waits until it serves.
    pub fn restart(&mut self, shard: usize) {
        let primary = &mut self.shards[shard].primary;
        primary.redis.restart();
        if self.topology == Topology::Cluster {
            wait_until("the node serves", || primary.says(&["CLUSTER", "INFO"], "state:ok"));
        }
    }

    /// Makes a shard's replica its primary, and waits until clients can learn of that.
    ///
    /// Under Sentinel the old primary goes on taking writes until [`Deployment::rejoin`], as it
    /// does for several seconds in production.
    pub fn promote(&mut self, shard: usize) {
        match &self.sentinel {
            Some(sentinel) => sentinel.promote(&self.shards[shard]),
            None => cluster::promote(&self.shards, shard),
        }
        let Shard { primary, replica } = &mut self.shards[shard];
        std::mem::swap(primary, replica.as_mut().expect("it was just promoted"));
    }

    /// Has the old primary follow the new one, starting it if it was killed.
    pub fn rejoin(&mut self, shard: usize) {
        let Shard { primary, replica } = &mut self.shards[shard];
        let replica = replica.as_mut().expect("a deployment with replicas");
        if !replica.says(&["PING"], "PONG") {
            // A cluster node that finds keys of another's slots takes them for a migration.
            _ = std::fs::remove_file(replica.redis.folder().join("dump.rdb"));
            replica.redis.restart();
        }
        if self.sentinel.is_some() {
            replica.redis.run(("REPLICAOF", "127.0.0.1", primary.port()));
        }
        replica.wait_until_in_step();
    }
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + 2 * PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
