//! The three databases. Each gives a test the URL of an empty database of its own.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection};
use tempfile::TempDir;

use crate::process::{self, Port, Process};

const NOBODY: u32 = 65_534;

fn made_by_root(folder: &TempDir) -> bool {
    folder.path().metadata().expect("the folder exists").uid() == 0
}

pub(crate) fn give_to_postgres(path: &Path) {
    if path.metadata().expect("the file exists").uid() == 0 {
        chown(path, Some(NOBODY), Some(NOBODY)).expect("root may give a file away");
    }
}

/// A PostgreSQL server with logical decoding, stopped on drop. User `postgres` needs no password.
#[derive(Debug)]
pub struct Postgres {
    process: Option<Process>,
    settings: Vec<String>,
    as_nobody: bool,
    port: Port,
    folder: TempDir,
}

impl Postgres {
    /// The server that all tests of this process share.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(|| Postgres::start(&[]));
        &SHARED
    }

    /// Starts a server with further settings, such as `"max_wal_senders=2"`.
    pub fn start(settings: &[&str]) -> Self {
        let arguments = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"];
        Self::create("initdb", &arguments, settings)
    }

    /// Starts a streaming replica of this server, with settings such as
    /// `"recovery_min_apply_delay=1s"`.
    pub fn replica(&self, settings: &[&str]) -> Self {
        let source = format!("--dbname={}", self.url("postgres"));
        let arguments = [&source, "--write-recovery-conf", "--checkpoint=fast", "--no-manifest"];
        Self::create("pg_basebackup", &arguments, settings)
    }

    fn create(program: &str, arguments: &[&str], settings: &[&str]) -> Self {
        let folder = process::folder();
        // PostgreSQL refuses to run as root.
        let as_nobody = made_by_root(&folder);
        give_to_postgres(folder.path());
        process::run(
            Self::command(program, as_nobody)
                .current_dir(&folder)
                .args(["--pgdata=data", "--no-sync"])
                .args(arguments),
        );
        let settings: Vec<_> = settings.iter().map(|&setting| setting.to_owned()).collect();
        let (port, process) =
            process::on_free_port(|port| Self::launch(port, &folder, &settings, as_nobody));
        Self { process: Some(process), settings, as_nobody, port, folder }
    }

    fn command(program: &str, as_nobody: bool) -> Command {
        let mut command = Command::new(process::program(program));
        if as_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// A further program that refuses to run as root.
    pub(crate) fn program(&self, name: &str) -> Command {
        Self::command(name, self.as_nobody)
    }

    fn launch(
        port: u16,
        folder: &TempDir,
        settings: &[String],
        as_nobody: bool,
    ) -> Result<Process, String> {
        let usual = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "fsync=off",
            "full_page_writes=off",
            "shared_buffers=32MB",
            "max_connections=300",
            "wal_level=logical",
            "max_wal_senders=40",
            "max_replication_slots=40",
        ];
        let mut command = Self::command("postgres", as_nobody);
        command.args(["-D", "data", "-p", &port.to_string()]);
        for setting in usual.into_iter().chain(settings.iter().map(String::as_str)) {
            command.args(["-c", setting]);
        }
        Process::start(&mut command, folder, "QUIT", "ready to accept")
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The URL of a database on it.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port())
    }

    /// Creates an empty database and returns its URL.
    pub async fn database(&self) -> String {
        let name = crate::unique("test");
        let mut admin = PgConnection::connect(&self.url("postgres")).await.expect("a connection");
        let create = AssertSqlSafe(format!("CREATE DATABASE {name} TEMPLATE template0"));
        sqlx::raw_sql(create).execute(&mut admin).await.expect("a new database");
        _ = admin.close().await;
        self.url(&name)
    }

    /// Suspends all of its processes while `meanwhile` runs.
    pub async fn frozen(&self, meanwhile: impl Future<Output = ()>) {
        /// Also after a panic, since a suspended server cannot be stopped.
        struct Thaw(Vec<u32>);
        impl Drop for Thaw {
            fn drop(&mut self) {
                self.0.iter().for_each(|id| _ = process::kill(*id, "CONT").output());
            }
        }

        let server = self.process.as_ref().expect("it runs");
        server.signal("STOP");
        let mut all = Thaw(vec![server.id()]);
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.id()));
        for id in children.expect("Linux lists them").split_whitespace().flat_map(str::parse) {
            all.0.push(id);
            _ = process::kill(id, "STOP").output();
        }
        meanwhile.await;
    }

    /// Stops it without a clean shutdown. The port stays reserved.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it runs, and starts it with the same data and port.
    pub fn restart(&mut self) {
        self.kill();
        let process = Self::launch(self.port(), &self.folder, &self.settings, self.as_nobody);
        self.process = Some(process.unwrap_or_else(|log| panic!("{log}")));
    }
}

/// A MariaDB server with a row binlog, stopped on drop. User `root` needs no password.
///
/// It is MySQL instead if `AFTERCOMMIT_TEST_MYSQLD` names that server's program.
#[derive(Debug)]
pub struct MariaDb {
    process: Option<Process>,
    options: Vec<String>,
    port: Port,
    folder: TempDir,
}

impl MariaDb {
    /// The server that all tests of this process share.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<MariaDb> = LazyLock::new(|| MariaDb::start(&[]));
        &SHARED
    }

    /// Starts a server with further options, such as `"--binlog-row-image=MINIMAL"`.
    pub fn start(options: &[&str]) -> Self {
        let folder = process::folder();
        process::run(Self::command("mariadb-install-db", &folder).args(match Self::is_mysql() {
            true => ["--initialize-insecure", "--skip-log-bin"],
            false => ["--auth-root-authentication-method=normal", "--skip-test-db"],
        }));
        let options: Vec<_> = options.iter().map(|&option| option.to_owned()).collect();
        let (port, process) = process::on_free_port(|port| Self::launch(port, &folder, &options));
        Self { process: Some(process), options, port, folder }
    }

    /// Whether the servers of this run are MySQL.
    pub fn is_mysql() -> bool {
        Self::mysqld().is_some()
    }

    fn mysqld() -> Option<PathBuf> {
        std::env::var_os("AFTERCOMMIT_TEST_MYSQLD").map(PathBuf::from)
    }

    fn command(program: &str, folder: &TempDir) -> Command {
        let mut command = Command::new(Self::mysqld().unwrap_or_else(|| process::program(program)));
        let path = folder.path().display();
        command
            .arg("--no-defaults")
            .arg(format!("--datadir={path}/data"))
            // A starting server deletes the temporary tables it finds, another server's too.
            .arg(format!("--tmpdir={path}"))
            .args(["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M"])
            .args(["--innodb-flush-method=nosync", "--innodb-use-native-aio=0"]);
        if Self::is_mysql() {
            command.args(["--mysqlx=OFF", "--performance-schema=OFF", "--sync-binlog=0"]);
            command.arg("--cte-max-recursion-depth=10000000");
        }
        command
    }

    fn launch(port: u16, folder: &TempDir, options: &[String]) -> Result<Process, String> {
        let mut command = Self::command("mariadbd", folder);
        command
            .args(made_by_root(folder).then_some("--user=root"))
            .args(["--bind-address=127.0.0.1", &format!("--port={port}"), "--socket=socket"])
            .args(["--log-bin=binlog", "--binlog-format=ROW", "--server-id=1"])
            .args(["--character-set-server=utf8mb4", "--max-connections=300"])
            .args(options);
        Process::start(&mut command, folder, "KILL", "ready for connections")
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The URL of a database on it.
    pub fn url(&self, database: &str) -> String {
        format!("mysql://root@127.0.0.1:{}/{database}", self.port())
    }

    /// Creates an empty database and returns its URL.
    pub async fn database(&self) -> String {
        let name = crate::unique("test");
        let mut admin = MySqlConnection::connect(&self.url("mysql")).await.expect("a connection");
        let create = AssertSqlSafe(format!("CREATE DATABASE {name}"));
        sqlx::raw_sql(create).execute(&mut admin).await.expect("a new database");
        _ = admin.close().await;
        self.url(&name)
    }

    /// Kills it. The port stays reserved.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it runs, and starts it with the same data and port.
    pub fn restart(&mut self) {
        self.kill();
        let process = Self::launch(self.port(), &self.folder, &self.options);
        self.process = Some(process.unwrap_or_else(|log| panic!("{log}")));
    }
}

/// An empty SQLite database, deleted on drop.
#[derive(Debug)]
pub struct SqliteFile(TempDir);

impl SqliteFile {
    /// Makes room for the file, which the first connection creates.
    pub fn new() -> Self {
        Self(process::folder())
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("sqlite://{}/test.db?mode=rwc", self.0.path().display())
    }
}

impl Default for SqliteFile {
    fn default() -> Self {
        Self::new()
    }
}
