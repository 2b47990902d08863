//! Server processes that cannot outlive the test, and ports for them.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// A loopback port that stays ours while its server is down.
#[derive(Debug)]
pub struct Port {
    number: u16,
    // Test processes agree that whoever holds the UDP port owns the TCP port of that number.
    _reservation: UdpSocket,
}

impl Port {
    /// Reserves a free port, below the range that the kernel gives to outgoing connections.
    pub fn reserve() -> Self {
        let attempt = |_| {
            let number = rand::random_range(12_000..32_000);
            let reservation = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            // Listening would keep the port busy for as long as another thread's fork holds it.
            let probe = tokio::net::TcpSocket::new_v4().ok()?;
            probe.set_reuseaddr(true).ok()?;
            probe.bind((Ipv4Addr::LOCALHOST, number).into()).ok()?;
            Some(Self { number, _reservation: reservation })
        };
        (0..1000).find_map(attempt).expect("no loopback port is free")
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// Listens on the port.
    pub fn listen(&self) -> TcpListener {
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.number)).expect("a reserved port is free")
    }
}

/// Starts a server on a reserved port, and on another if a stranger takes that one first.
pub fn on_free_port<T>(mut start: impl FnMut(u16) -> Result<T, String>) -> (Port, T) {
    let mut attempts = 0;
    loop {
        let port = Port::reserve();
        attempts += 1;
        match start(port.number()) {
            Ok(server) => return (port, server),
            Err(log) if attempts < 5 && log.contains("already in use") => {}
            Err(log) => panic!("{log}"),
        }
    }
}

/// Finds a program on `PATH`, or where Debian keeps servers.
pub fn program(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut postgres: Vec<_> =
        fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().collect();
    postgres.sort_by_key(|version| std::cmp::Reverse(version.file_name()));
    std::env::split_paths(&path)
        .chain([PathBuf::from("/usr/sbin")])
        .chain(postgres.iter().map(|version| version.path().join("bin")))
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
        .unwrap_or_else(|| panic!("`{name}` is not installed; tests/run installs it"))
}

/// A new folder for a server's files, deleted on drop.
pub fn folder() -> TempDir {
    TempDir::with_prefix("aftercommit-test-").expect("a temporary folder")
}

/// Runs a program to its end. Panics with its output if it fails.
pub fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?} failed:\n{out}{err}");
}

/// The command that sends a signal to a process of ours.
pub fn kill(id: u32, signal: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"kill -s "$1" "$2""#, "sh", signal, &id.to_string()]);
    command
}

/// Unless it is dismissed with a line, this stops the server when its input closes, which the
/// kernel does however the test process ends.
const WATCHDOG: &str = r#"
    read -r dismissed && exit
    kill -s "$2" "$1"; kill -s CONT "$1"
    for _ in 1 2 3 4 5; do kill -0 "$1" && sleep 1; done
    rm -rf -- "$3"
"#;

/// A running server. It is stopped on drop, and also if the test process exits or is killed.
#[derive(Debug)]
pub struct Process {
    server: Child,
    watchdog: Child,
    stop_signal: &'static str,
    log: PathBuf,
}

impl Process {
    /// Starts `command` in `folder` and waits until it prints `ready`, which shows that the port is
    /// its own. `stop_signal`, such as `KILL`, must end it and its children at once. If the test
    /// process dies, the folder is deleted too. The error holds the server's output.
    pub fn start(
        command: &mut Command,
        folder: &TempDir,
        stop_signal: &'static str,
        ready: &str,
    ) -> Result<Self, String> {
        let log = folder.path().join(crate::unique("log"));
        let output = File::create(&log).expect("a log file");
        let server = command
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(output.try_clone().expect("a second handle"))
            .stderr(output)
            .spawn()
            .map_err(|error| format!("{command:?}: {error}"))?;
        let watchdog = watchdog(server.id(), stop_signal, folder.path());
        let mut process = Self { server, watchdog, stop_signal, log };

        let deadline = Instant::now() + 2 * crate::PATIENCE;
        while !process.log().contains(ready) {
            if process.has_exited() || Instant::now() > deadline {
                return Err(format!("{command:?} did not start:\n{}", process.log()));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(process)
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.server.id()
    }

    /// Everything it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Sends a signal, such as `STOP` or `CONT`.
    pub fn signal(&self, name: &str) {
        run(&mut kill(self.id(), name));
    }

    fn has_exited(&mut self) -> bool {
        !matches!(self.server.try_wait(), Ok(None))
    }
}

fn watchdog(server: u32, stop_signal: &str, folder: &Path) -> Child {
    Command::new("sh")
        .args(["-c", WATCHDOG, "watchdog", &server.to_string(), stop_signal])
        .arg(folder)
        // Out of reach of the Ctrl-C that ends the test.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("sh runs")
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.stop_signal == "KILL" {
            _ = self.server.kill();
        } else if !self.has_exited() {
            _ = kill(self.id(), self.stop_signal).output();
            _ = kill(self.id(), "CONT").output();
        }
        if let Some(mut input) = self.watchdog.stdin.take() {
            _ = input.write_all(b"\n");
        }
        _ = self.watchdog.wait();
        _ = self.server.wait();
    }
}

/// For a test that needs a process to itself. The first call runs the test again in one, and only
/// there does this return true.
pub fn is_alone() -> bool {
    const ALONE: &str = "AFTERCOMMIT_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return true;
    }
    let mut alone = Command::new(std::env::current_exe().unwrap());
    alone.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(ALONE, "1");
    let output = alone.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    false
}
