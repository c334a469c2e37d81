//! A real PostgreSQL server, its standbys, and PgBouncer.

use std::fs::Permissions;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::process::watchdog;
use crate::{Process, Proxy, Scratch, Signal, free_address, wait_until};

/// Neither server runs as root.
const NOBODY: u32 = 65534;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn give_to_server(path: &Path) {
    if is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).expect("chown a server's file");
    }
}

fn server_folder() -> Scratch {
    let folder = Scratch::new();
    give_to_server(folder.path());
    folder
}

/// A program from an unpacked Debian package finds the libraries that were unpacked with it.
fn libraries(program: &Path) -> Option<(&'static str, PathBuf)> {
    let usr = program.ancestors().find(|folder| folder.ends_with("usr"))?;
    Some(("LD_LIBRARY_PATH", usr.join(format!("lib/{}-linux-gnu", std::env::consts::ARCH))))
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(libraries(program));
    command
}

fn as_server(program: impl AsRef<Path>) -> Command {
    let program = program.as_ref();
    let mut command = if is_root() { as_nobody(program) } else { command(program) };
    command.current_dir("/");
    command
}

fn as_nobody(program: &Path) -> Command {
    let mut command = Command::new(locate("setpriv"));
    command.env_clear().envs(libraries(program));
    command.args([&format!("--reuid={NOBODY}"), &format!("--regid={NOBODY}"), "--clear-groups"]);
    // It may be installed in a checkout under somebody's home. The secure bit lets `access` see the capability.
    let is_private = |path: &Path| path.metadata().is_ok_and(|it| it.permissions().mode() & 1 == 0);
    if program.ancestors().any(is_private) {
        command.args(["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]);
        command.arg("--securebits=+no_setuid_fixup");
    }
    command.arg(program);
    command
}

/// The real file behind `program` on `PATH`.
fn locate(program: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).find_map(|it| it.join(program).canonicalize().ok());
    found
        .unwrap_or_else(|| panic!("no {program}. Servers are installed by `PATH=$(scripts/tools)`"))
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A running PostgreSQL. It trusts every login, has no TLS and does not sync, until it is [told](Self::configure).
#[derive(Debug)]
pub struct Postgres {
    /// The server, and the watchdog that frees its shared memory. `None` while it is down.
    running: Option<(Process, Child)>,
    address: SocketAddr,
    programs: PathBuf,
    /// A standby's way to its primary.
    upstream: Option<Proxy>,
    folder: Scratch,
}

impl Postgres {
    /// Starts conda-forge's newest.
    pub fn start() -> Self {
        Self::start_program("postgres-newest")
    }

    /// Starts `postgres-newest` or `postgres-debian`.
    pub fn start_program(program: &str) -> Self {
        let mut server = Self::new(locate(program).with_file_name(""), free_address(), None);
        let mut initdb = as_server(server.programs.join("initdb"));
        initdb.args(["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]);
        output(initdb.arg(server.data())).expect("initdb");
        let settings = "fsync = off\nshared_buffers = 32MB\nmax_connections = 200\n\
                        dynamic_shared_memory_type = mmap\nwal_keep_size = 32MB\n";
        // An unoptimized client needs seconds for the default. Debian's is too old for the setting.
        let scram = if program == "postgres-newest" { "scram_iterations = 16\n" } else { "" };
        std::fs::write(server.data().join("postgresql.conf"), [settings, scram].concat())
            .expect("write the settings");
        server.restart();
        server
    }

    fn new(programs: PathBuf, address: SocketAddr, upstream: Option<Proxy>) -> Self {
        Self { running: None, address, programs, upstream, folder: server_folder() }
    }

    fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The folder of its unix socket.
    pub fn socket_folder(&self) -> &Path {
        self.folder.path()
    }

    /// The store in `schema`, as the superuser.
    pub fn store_address(&self, schema: &str) -> String {
        Self::store_address_at(&[self.address], schema)
    }

    /// The same, by way of these servers or proxies.
    pub fn store_address_at(hosts: &[SocketAddr], schema: &str) -> String {
        let hosts: Vec<_> = hosts.iter().map(SocketAddr::to_string).collect();
        format!("postgres://postgres@{}/postgres?perkey_schema={schema}", hosts.join(","))
    }

    /// The `psql` of its own version, without Debian's wrapper.
    pub fn psql_program(&self) -> PathBuf {
        self.programs.join("psql")
    }

    /// `psql` as the superuser, printing bare values and stopping at an error.
    pub fn psql(&self) -> Command {
        let mut psql = command(&self.psql_program());
        psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-U", "postgres", "-h"]);
        psql.arg(self.folder.path()).args(["-p", &self.address.port().to_string()]);
        psql.env("PGCLIENTENCODING", "UTF8");
        psql
    }

    /// What `sql` prints, or its error.
    pub fn try_sql(&self, sql: &str) -> Result<String, String> {
        output(self.psql().args(["-c", sql]))
    }

    /// What `sql` prints.
    pub fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// Writes a file in its data folder, such as `pg_hba.conf` or `server.key`. It counts from the next start.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.folder.write(Path::new("data").join(name), contents);
        std::fs::set_permissions(&path, Permissions::from_mode(0o600)).expect("chmod");
        give_to_server(&path);
    }

    /// Adds lines to `postgresql.conf`, and restarts.
    pub fn configure(&mut self, lines: &str) {
        let old =
            std::fs::read_to_string(self.data().join("postgresql.conf")).expect("the settings");
        self.write("postgresql.conf", old + lines + "\n");
        self.restart();
    }

    /// Stops it as a crash would: what it has not written out is lost.
    pub fn crash(&mut self) {
        if let Some((mut process, mut watchdog)) = self.running.take() {
            process.signal(Signal::QUIT);
            process.wait();
            let _ = watchdog.kill();
            let _ = watchdog.wait();
        }
    }

    /// Crashes it if it runs, starts it, and waits until it serves.
    pub fn restart(&mut self) {
        self.crash();
        let mut command = as_server(self.programs.join("postgres"));
        command.arg("-D").arg(self.data()).arg("-k").arg(self.folder.path());
        command.args(["-h", "127.0.0.1", "-p", &self.address.port().to_string()]);
        let mut process = Process::spawn(&mut command, self.folder.join("log"));
        process.wait_ready(|| self.try_sql("select").is_ok());
        let lock_file =
            std::fs::read_to_string(self.data().join("postmaster.pid")).expect("its lock");
        let segment = lock_file.lines().nth(6).and_then(|line| line.split_whitespace().nth(1));
        let watchdog = watchdog(r#"ipcrm -m "$1""#, Path::new(segment.expect("its segment")));
        self.running = Some((process, watchdog));
    }

    /// Starts an asynchronous standby of it at `address`.
    pub fn standby(&self, address: SocketAddr) -> Self {
        let upstream = Proxy::start(self.address);
        let port = upstream.address().port().to_string();
        let mut standby = Self::new(self.programs.clone(), address, Some(upstream));
        let mut backup = as_server(self.programs.join("pg_basebackup"));
        backup.args([
            "-h",
            "127.0.0.1",
            "-p",
            &port,
            "-U",
            "postgres",
            "-R",
            "-c",
            "fast",
            "-N",
            "-D",
        ]);
        output(backup.arg(standby.data())).expect("pg_basebackup");
        standby.restart();
        standby
    }

    /// Waits until this standby has all that `primary` has written, and lets it get no more.
    pub fn fall_behind(&self, primary: &Self) {
        let position = primary.sql("select pg_current_wal_lsn()");
        let has_it = format!("select pg_last_wal_replay_lsn() >= '{position}'");
        wait_until("the standby to catch up", || self.sql(&has_it) == "t");
        self.upstream.as_ref().expect("a standby").refuse();
    }

    /// Makes this standby a primary.
    pub fn promote(&mut self) {
        self.upstream = None;
        assert_eq!(self.sql("select pg_promote(true, 120)"), "t");
    }

    /// All that it has logged since it was made.
    pub fn log(&self) -> String {
        self.running.as_ref().map(|(process, _)| process.log()).unwrap_or_default()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

/// A running PgBouncer in transaction mode, which gives a client's transactions to its server connections in turn.
#[derive(Debug)]
pub struct PgBouncer {
    _process: Process,
    address: SocketAddr,
    _folder: Scratch,
}

impl PgBouncer {
    /// Starts it in front of `server`. It trusts the superuser, and gives `app` the password `secret`.
    pub fn start(server: &Postgres) -> Self {
        let (folder, address) = (server_folder(), free_address());
        let users = folder.write("users", "\"postgres\" \"\"\n\"app\" \"secret\"\n");
        let rules = folder
            .write("hba", "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n");
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\n\
             unix_socket_dir =\nauth_type = hba\nauth_file = {}\nauth_hba_file = {}\npool_mode = transaction\n\
             server_round_robin = 1\nmax_client_conn = 500\n",
            server.address.port(),
            address.port(),
            users.display(),
            rules.display(),
        );
        let mut command = as_server(locate("pgbouncer"));
        command.arg(folder.write("pgbouncer.ini", settings));
        let mut process = Process::spawn(&mut command, folder.join("log"));
        process.wait_ready(|| TcpStream::connect(address).is_ok());
        Self { _process: process, address, _folder: folder }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
