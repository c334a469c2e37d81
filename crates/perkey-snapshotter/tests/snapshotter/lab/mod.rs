//! The program and everything around it: a resolver, VMs and a client, on Unix sockets and loopback.

pub(crate) mod grpc;
pub(crate) mod resolver;
pub(crate) mod vm;

use std::path::PathBuf;
use std::process::Command;

use perkey_testing::{Process, Scratch, eventually, free_port};
use serde_json::Value;

use self::grpc::Client;
use self::resolver::Resolver;
use self::vm::Vm;

pub(crate) struct Lab {
    pub(crate) process: Process,
    pub(crate) client: Client,
    pub(crate) resolver: Resolver,
    pub(crate) discovery_port: u16,
    pub(crate) socket: PathBuf,
    pub(crate) config: PathBuf,
    pub(crate) folder: Scratch,
}

pub(crate) fn program() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_perkey-snapshotter"));
    command.env_remove("NOTIFY_SOCKET");
    command
}

impl Lab {
    /// `settings` are `key = value` lines under `[snapshotter]`. Time limits that they leave out are
    /// too long for a busy machine to reach.
    pub(crate) async fn start(settings: &[&str]) -> Self {
        let (folder, resolver, discovery_port) =
            (Scratch::new(), Resolver::start().await, free_port());
        let (socket, metrics_port) = (folder.join("run/demux.sock"), free_port());
        let defaults = [
            &format!("listener.address = {socket:?}"),
            "proxy.address.resolver.type = 'http'",
            &format!("proxy.address.resolver.address = 'http://{}'", resolver.address),
            "dialer.timeout = '10m'",
            "gc.timeout = '10m'",
            "cache.poll_connection_frequency = '1h'",
            "metrics.enable = true",
            &format!("metrics.port_range = '{metrics_port}-{metrics_port}'"),
            &format!("metrics.service_discovery_port = {discovery_port}"),
        ];
        let is_set =
            |line: &str| settings.iter().any(|set| set.split(' ').next() == line.split(' ').next());
        let lines = Vec::from_iter(
            defaults.into_iter().filter(|line| !is_set(line)).chain(settings.iter().copied()),
        );
        let config = folder.write("config.toml", format!("[snapshotter]\n{}\n", lines.join("\n")));
        let process = Self::launch(program().arg("-config").arg(&config), folder.join("log")).await;
        Self {
            process,
            client: Client::new(&socket),
            resolver,
            discovery_port,
            socket,
            config,
            folder,
        }
    }

    pub(crate) async fn launch(command: &mut Command, log: PathBuf) -> Process {
        let mut process = Process::spawn(command, log);
        eventually("the snapshotter listens", async || {
            assert_eq!(process.exit_status(), None);
            process.log().contains("msg=\"listening\"")
        })
        .await;
        process
    }

    /// Starts a VM and tells the resolver.
    pub(crate) fn vm(&self, namespace: &str) -> Vm {
        let vm = Vm::start(self.folder.path(), namespace);
        self.resolver.add(namespace, &vm);
        vm
    }

    /// Starts a VM and makes its first call.
    pub(crate) async fn cached_vm(&self, namespace: &str) -> Vm {
        let vm = self.vm(namespace);
        self.client.stat(namespace).await.unwrap();
        vm
    }

    pub(crate) async fn discovery(&self) -> Vec<Value> {
        serde_json::from_str(&get(self.discovery_port, "/").await.unwrap().text().await.unwrap())
            .unwrap()
    }

    /// The port of the only metrics proxy.
    pub(crate) async fn proxy_port(&self) -> u16 {
        let [target] = &self.discovery().await[..] else {
            panic!("there is not exactly one target")
        };
        target["targets"][0].as_str().unwrap().strip_prefix("localhost:").unwrap().parse().unwrap()
    }

    /// One of the program's own metrics, or 0 if it has no sample yet.
    pub(crate) async fn metric(&self, name: &str) -> usize {
        let text = get(self.discovery_port, "/metrics").await.unwrap().text().await.unwrap();
        let start = format!("perkey_snapshotter_{name} ");
        text.lines()
            .find_map(|line| line.strip_prefix(&start))
            .map_or(0, |value| value.parse().unwrap())
    }

    /// A figure from the process's status, in KiB.
    pub(crate) fn memory(&self, name: &str) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.split_once(name).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

/// A setting with a range of `count` ports, and its first port. Nothing else is given the first few.
pub(crate) fn port_range(count: u16) -> (String, u16) {
    loop {
        let first = free_port();
        if (1..count.min(4)).all(|n| free_port() == first + n) {
            return (format!("metrics.port_range = '{first}-{}'", first + count - 1), first);
        }
    }
}

pub(crate) fn http_client() -> reqwest::Client {
    perkey_program::prepare_tls();
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(perkey_testing::PATIENCE)
        .build()
        .unwrap()
}

pub(crate) async fn get(port: u16, path: &str) -> reqwest::Result<reqwest::Response> {
    http_client().get(format!("http://127.0.0.1:{port}{path}")).send().await
}

/// Lets this process hold both ends of a thousand VMs' sockets.
pub(crate) fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}
