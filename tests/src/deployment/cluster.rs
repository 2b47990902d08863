//! Forming a cluster, failing it over and moving its slots.

use std::time::{Duration, Instant};

use super::{Deployment, Node, Shard, wait_until};

pub(super) const SETTINGS: &str = "
    --cluster-enabled yes --cluster-announce-ip 127.0.0.1 --cluster-node-timeout 4000
    --cluster-replica-no-failover yes --cluster-allow-replica-migration no
    --cluster-require-full-coverage no";

const SLOTS: usize = 16384;

impl Node {
    fn id(&self) -> String {
        self.redis.command(&["CLUSTER", "MYID"])
    }

    /// Whether, as far as this node knows, the node `id` has the flag.
    fn sees(&self, id: &str, flag: &str) -> bool {
        let nodes: String = self.redis.command(&["CLUSTER", "NODES"]);
        let line = nodes.lines().find(|line| line.starts_with(id));
        line.and_then(|line| line.split(' ').nth(2)).is_some_and(|flags| flags.contains(flag))
    }
}

pub(super) fn form(shards: &[Shard]) {
    let nodes: Vec<_> = shards.iter().flat_map(Shard::nodes).collect();
    for (index, shard) in shards.iter().enumerate() {
        let [first, end] = [index, index + 1].map(|index| index * SLOTS / shards.len());
        shard.primary.redis.run(("CLUSTER", "ADDSLOTSRANGE", first, end - 1));
    }
    for (index, node) in nodes.iter().enumerate() {
        node.redis.run(("CLUSTER", "SET-CONFIG-EPOCH", index + 1));
    }
    for (index, node) in nodes.iter().enumerate() {
        for other in &nodes[..index] {
            node.redis.run(("CLUSTER", "MEET", "127.0.0.1", other.port(), other.bus_port.number()));
        }
    }
    let ids: Vec<_> = nodes.iter().map(|node| node.id()).collect();
    let formed = |node: &&Node| {
        let info = |text| node.says(&["CLUSTER", "INFO"], text);
        info("state:ok") && info("slots_ok:16384") && ids.iter().all(|id| node.sees(id, "master"))
    };
    wait_until("the cluster has formed", || nodes.iter().all(formed));

    let pairs =
        || shards.iter().filter_map(|shard| Some((&shard.primary, shard.replica.as_ref()?)));
    pairs()
        .for_each(|(primary, replica)| replica.redis.run(("CLUSTER", "REPLICATE", primary.id())));
    for (_, replica) in pairs() {
        replica.wait_until_in_step();
        let id = replica.id();
        wait_until("the replica is known", || nodes.iter().all(|node| node.sees(&id, "slave")));
    }
}

pub(super) fn promote(shards: &[Shard], index: usize) {
    let (old, new) = (&shards[index].primary, shards[index].replica());
    let (id, alive) = (new.id(), old.says(&["PING"], "PONG"));
    let mut asked: Option<Instant> = None;
    wait_until("the replica is promoted", || {
        // An attempt lapses after 5 s, and the primaries do not vote twice in quick succession.
        if asked.is_none_or(|asked| asked.elapsed() > Duration::from_secs(6)) {
            let how = (!alive).then_some("TAKEOVER");
            asked = new
                .redis
                .try_command::<()>(("CLUSTER", "FAILOVER", how))
                .ok()
                .map(|()| Instant::now());
        }
        new.says(&["INFO", "replication"], "role:master")
    });
    let others = shards.iter().flat_map(Shard::nodes);
    for node in others.filter(|node| alive || node.port() != old.port()) {
        wait_until("the new primary is known", || node.sees(&id, "master"));
    }
}

/// Slots, in a cluster.
impl Deployment {
    /// The slot of a key.
    pub fn slot(&self, key: &str) -> u16 {
        self.primary(0).command(("CLUSTER", "KEYSLOT", key))
    }

    /// The shard that holds a key, which must exist.
    pub fn shard_of(&self, key: &str) -> usize {
        let holds = |&shard: &usize| self.primary(shard).keys("*").iter().any(|held| held == key);
        (0..self.shards()).find(holds).unwrap_or_else(|| panic!("no shard holds {key}"))
    }

    /// Adds a primary that has no slots, and returns its shard.
    pub fn add_shard(&mut self) -> usize {
        let new = Node::start(Self::builder(super::Topology::Cluster), None);
        let id = new.id();
        for node in self.nodes() {
            new.redis.run(("CLUSTER", "MEET", "127.0.0.1", node.port(), node.bus_port.number()));
        }
        let met = |node: &Node| node.sees(&id, "master") && new.sees(&node.id(), "master");
        wait_until("the new primary has joined", || {
            self.nodes().all(met) && new.says(&["CLUSTER", "INFO"], "state:ok")
        });
        self.shards.push(Shard { primary: new, replica: None });
        self.shards() - 1
    }

    /// Opens a migration. From here on, keys that `from` lacks are answered with `ASK`.
    pub fn begin_migration(&self, slot: u16, from: usize, to: usize) {
        let (from, to) = (&self.shards[from].primary, &self.shards[to].primary);
        to.redis.run(("CLUSTER", "SETSLOT", slot, "IMPORTING", from.id()));
        from.redis.run(("CLUSTER", "SETSLOT", slot, "MIGRATING", to.id()));
    }

    /// Moves one key of an open migration, if any is left.
    pub fn migrate_key(&self, slot: u16, from: usize, to: usize) -> bool {
        let keys: Vec<Vec<u8>> = self.primary(from).command(("CLUSTER", "GETKEYSINSLOT", slot, 1));
        let Some(key) = keys.first() else { return false };
        let port = self.shards[to].primary.port();
        self.primary(from).run(("MIGRATE", "127.0.0.1", port, key, 0, 30_000, "REPLACE"));
        true
    }

    /// The shard that has the slot of `key`, which need not exist.
    pub fn owner_of(&self, key: &str) -> usize {
        let answers =
            |shard: &usize| self.primary(*shard).try_command::<u8>(("EXISTS", key)).is_ok();
        (0..self.shards()).find(answers).expect("every slot has an owner")
    }

    /// Moves the remaining keys and hands the slot over.
    pub fn finish_migration(&self, slot: u16, from: usize, to: usize) {
        while self.migrate_key(slot, from, to) {}
        let id = self.shards[to].primary.id();
        let others = (0..self.shards()).filter(|shard| ![to, from].contains(shard));
        for shard in [to, from].into_iter().chain(others) {
            self.primary(shard).run(("CLUSTER", "SETSLOT", slot, "NODE", &id));
        }
    }
}
