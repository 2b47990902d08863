//! PgBouncer in transaction mode.

use std::fs;

use tempfile::TempDir;

use crate::Postgres;
use crate::database::give_to_postgres;
use crate::process::{self, Port, Process};

/// It has two server connections, and gives them out in turn. It is stopped on drop.
pub struct PgBouncer {
    _process: Process,
    port: Port,
    name: String,
    _folder: TempDir,
}

impl PgBouncer {
    /// Starts one for the database and the role of this `name`.
    pub fn start(server: &Postgres, name: &str) -> Self {
        let folder = process::folder();
        give_to_postgres(folder.path());
        let (port, process) = process::on_free_port(|port| {
            let settings = format!(
                "[databases]\n{name} = host=127.0.0.1 port={} user={name}\n\
                 [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
                 auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n\
                 server_round_robin = 1\nmax_prepared_statements = 100\n\
                 ignore_startup_parameters = extra_float_digits, jit\n",
                server.port()
            );
            fs::write(folder.path().join("pgbouncer.ini"), settings).expect("a file");
            let mut command = server.program("pgbouncer");
            Process::start(command.arg("pgbouncer.ini"), &folder, "KILL", "process up")
        });
        Self { _process: process, port, name: name.into(), _folder: folder }
    }

    /// The database's URL through it.
    pub fn url(&self) -> String {
        format!("postgres://{0}@127.0.0.1:{1}/{0}", self.name, self.port.number())
    }
}
