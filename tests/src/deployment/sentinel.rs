//! One Sentinel, watching one shard.

use std::process::Command;

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use super::{Shard, wait_until};
use crate::process::{self, Port, Process};
use crate::{Binary, Certificates, PATIENCE};

/// The name under which Sentinel knows the primary.
pub const SERVICE: &str = "cache";

#[derive(Debug)]
pub(super) struct Sentinel {
    _process: Process,
    port: Port,
    tls_port: Option<Port>,
    _folder: TempDir,
}

impl Sentinel {
    pub fn start(binary: Binary, shard: &Shard, certificates: Option<&Certificates>) -> Self {
        let primary = shard.primary.port();
        shard.replica().redis.run(("REPLICAOF", "127.0.0.1", primary));
        shard.replica().wait_until_in_step();

        let (folder, tls_port) = (process::folder(), certificates.map(|_| Port::reserve()));
        let settings = format!(
            "sentinel monitor {SERVICE} 127.0.0.1 {primary} 1\n\
             sentinel down-after-milliseconds {SERVICE} 600000\n\
             sentinel failover-timeout {SERVICE} 10000\n"
        );
        let (port, process) = process::on_free_port(|port| {
            std::fs::write(folder.path().join("sentinel.conf"), &settings).expect("a new file");
            let mut command = Command::new(binary.path());
            command.args(["sentinel.conf", "--sentinel", "--bind", "127.0.0.1"]);
            command.args(["--port", &port.to_string()]);
            if let (Some(certificates), Some(port)) = (certificates, &tls_port) {
                command.args(certificates.server_args(port.number()));
                command.args(["--tls-replication", "yes"]);
            }
            Process::start(&mut command, &folder, "KILL", "+monitor")
        });
        let sentinel = Self { _process: process, port, tls_port, _folder: folder };
        // So that it notices a returned replica soon, and does not sulk after a busy moment.
        let quicker = ["DEBUG", "info-period", "500", "tilt-period", "500"];
        sentinel.ask::<()>(&quicker).expect("Sentinel takes its settings");
        sentinel
    }

    pub fn port(&self) -> u16 {
        self.tls_port.as_ref().unwrap_or(&self.port).number()
    }

    fn ask<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let client = redis::Client::open(("127.0.0.1", self.port.number()))?;
        let mut connection = client.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        redis::cmd("SENTINEL").arg(words).query(&mut connection)
    }

    pub fn promote(&self, shard: &Shard) {
        let names_the_replica = || {
            let address = self.ask::<(String, u16)>(&["GET-MASTER-ADDR-BY-NAME", SERVICE]);
            address.is_ok_and(|(_, port)| port == shard.replica().port())
        };
        // It refuses until it knows the replica, and while its last failover is winding up.
        wait_until("Sentinel begins a failover", || self.ask::<()>(&["FAILOVER", SERVICE]).is_ok());
        wait_until("Sentinel names the new primary", names_the_replica);
    }
}
