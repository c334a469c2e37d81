//! A cluster for one test: a real API server with the stock RBAC, test routers, and the built
//! program.
//!
//! Node number `n` is called [`node`]`(n)` and its router [`peer`]`(n)`.

mod gate;
mod mesh;
mod servers;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use perkey_testing::{Account, ApiServer, AuditEvent, Process, wait_until};
use serde_json::{Value, json};

use self::mesh::Mesh;
pub(crate) use self::servers::Servers;

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_perkey-reclaimer");
pub(crate) const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/weave-net";
pub(crate) const LIST: &str = "kube-peers.weave.works/peers";

/// The ConfigMap's name is fixed and Nodes have no namespace, so tests take turns.
static API: LazyLock<Mutex<ApiServer>> = LazyLock::new(|| {
    let api = ApiServer::start();
    api.apply(include_str!("rbac.yaml"));
    Mutex::new(api)
});

pub(crate) fn peer(n: usize) -> String {
    format!("02:00:00:00:{:02x}:{:02x}", n / 256, n % 256)
}

pub(crate) fn peers(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(peer).collect()
}

pub(crate) fn node(n: usize) -> String {
    format!("node-{n:04}")
}

/// From the range that is set aside for tests. It is only ever printed, or told to a test router.
pub(crate) fn address(n: usize) -> String {
    format!("198.19.{}.{}", n / 256, n % 256)
}

pub(crate) fn claim_key(n: usize) -> String {
    format!("kube-peers.weave.works/{}", peer(n).replace(':', "_"))
}

/// The program, with no environment but the addresses of its two servers.
pub(crate) fn command(program: &Path, kubeconfig: &Path, router: SocketAddr) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("KUBECONFIG", kubeconfig).env("WEAVE_HTTP_ADDR", router.to_string());
    command
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub(crate) fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }
}

pub(crate) fn await_log(process: &mut Process, text: &str) {
    wait_until(&format!("{text:?} in the log"), || {
        let ended = process.exit_status();
        process.log().contains(text) || ended.is_some_and(|status| panic!("it ended with {status}"))
    });
}

pub(crate) struct Cluster {
    pub(crate) servers: Servers,
    pub(crate) api: MutexGuard<'static, ApiServer>,
    pub(crate) program: PathBuf,
    /// What programs are started with.
    pub(crate) kubeconfig: PathBuf,
    logs: AtomicUsize,
}

impl Cluster {
    /// No Nodes, no ConfigMap and no ring.
    pub(crate) fn fresh() -> Self {
        let api = API.lock().unwrap_or_else(PoisonError::into_inner);
        let kubeconfig = api.service_account("kube-system", "weave-net").kubeconfig();
        let cluster = Self {
            servers: Servers::new(),
            api,
            program: PROGRAM.into(),
            kubeconfig,
            logs: 0.into(),
        };
        cluster.clear();
        cluster
    }

    /// Nodes 1 to `size`, whose routers run, own addresses and are listed.
    pub(crate) fn of(size: usize) -> Self {
        let cluster = Self::fresh();
        cluster.populate(size, &json!({}));
        cluster
    }

    pub(crate) fn clear(&self) {
        self.api.delete("/api/v1/nodes");
        self.api.request("DELETE", CONFIG_MAP, None);
        *self.mesh() = Mesh::default();
    }

    /// As [`Self::of`], with `status` in each Node beside its address.
    pub(crate) fn populate(&self, size: usize, status: &Value) {
        let empty = json!({"metadata": {"name": "weave-net"}});
        self.api.post("/api/v1/namespaces/kube-system/configmaps", &empty);
        for n in 1..=size {
            let mut status = status.clone();
            status["addresses"] = json!([{"type": "InternalIP", "address": address(n)}]);
            self.create_node(n, status);
            self.start_router(n, n);
        }
        self.set_list((1..=size).map(|n| (peer(n), node(n))));
    }

    pub(crate) fn account(&self) -> Account<'_> {
        self.api.service_account("kube-system", "weave-net")
    }

    /// Lets the gate see the API requests of the programs that start from now on.
    pub(crate) fn relayed(mut self) -> Self {
        self.kubeconfig = self.servers.relay(&self.kubeconfig);
        self
    }

    pub(crate) fn mesh(&self) -> MutexGuard<'_, Mesh> {
        self.servers.mesh.lock().unwrap()
    }

    pub(crate) fn start_router(&self, n: usize, on_node: usize) {
        let mut mesh = self.mesh();
        mesh.running.insert(peer(n), node(on_node));
        mesh.ring.push(peer(n));
    }

    pub(crate) fn stop_router(&self, n: usize) {
        self.mesh().running.remove(&peer(n));
    }

    pub(crate) fn create_node(&self, n: usize, status: Value) {
        self.api.post("/api/v1/nodes", &json!({"metadata": {"name": node(n)}, "status": status}));
    }

    pub(crate) fn delete_node(&self, n: usize) {
        self.api.delete(&format!("/api/v1/nodes/{}", node(n)));
    }

    /// Stops the routers and deletes their Nodes.
    pub(crate) fn destroy(&self, numbers: impl IntoIterator<Item = usize>) {
        for n in numbers {
            self.stop_router(n);
            self.delete_node(n);
        }
    }

    pub(crate) fn annotate(&self, key: &str, value: &str) {
        self.api.patch(CONFIG_MAP, &json!({"metadata": {"annotations": {key: value}}}));
    }

    pub(crate) fn set_list(&self, entries: impl IntoIterator<Item = (String, String)>) {
        let entries =
            entries.into_iter().map(|(peer, node)| json!({"PeerName": peer, "NodeName": node}));
        self.annotate(LIST, &json!({"Peers": Vec::from_iter(entries)}).to_string());
    }

    pub(crate) fn set_claim(&self, on: usize, holder: usize) {
        self.annotate(&claim_key(on), &peer(holder));
    }

    pub(crate) fn annotations(&self) -> BTreeMap<String, String> {
        let (_, mut object) = self.api.request("GET", CONFIG_MAP, None);
        serde_json::from_value(object["metadata"]["annotations"].take()).unwrap_or_default()
    }

    /// The listed peers, and the other annotations, from one read.
    pub(crate) fn ledger(&self) -> (Vec<String>, BTreeMap<String, String>) {
        let mut annotations = self.annotations();
        let list: Value =
            annotations.remove(LIST).map_or(Value::Null, |list| list.parse().unwrap());
        let entries = list["Peers"].as_array().into_iter().flatten();
        (entries.map(|entry| entry["PeerName"].as_str().unwrap().to_owned()).collect(), annotations)
    }

    /// Whether exactly these peers are listed, and nothing is claimed.
    pub(crate) fn is_clean(&self, listed: impl IntoIterator<Item = usize>) -> bool {
        self.ledger() == (peers(listed), BTreeMap::new())
    }

    pub(crate) fn await_clean(&self, listed: impl IntoIterator<Item = usize> + Clone) {
        wait_until("a clean list", || self.is_clean(listed.clone()));
    }

    /// The peers of all takeovers so far, sorted, with repeats.
    pub(crate) fn taken(&self) -> Vec<String> {
        let mut taken: Vec<_> =
            self.mesh().takeovers.iter().map(|(_, peer)| peer.clone()).collect();
        taken.sort();
        taken
    }

    /// The requests that the program has made since the API server started.
    pub(crate) fn requests(&self) -> Vec<AuditEvent> {
        self.api.requests().into_iter().filter(|event| event.user.ends_with(":weave-net")).collect()
    }

    /// The program in the pod of Node `n`.
    pub(crate) fn command(&self, n: usize, arguments: &[&str]) -> Command {
        let mut command = command(&self.program, &self.kubeconfig, self.servers.router(peer(n)));
        command.args(arguments);
        command
    }

    /// The same, with the flags that the launch script gives to `-reclaim` and to the daemon.
    fn named_command(&self, n: usize, arguments: &[&str]) -> Command {
        let (node, peer) = (format!("-node-name={}", node(n)), format!("-peer-name={}", peer(n)));
        self.command(n, &[&[&node, &peer, "-log-level=debug"], arguments].concat())
    }

    pub(crate) fn run(&self, n: usize, arguments: &[&str]) -> Ended {
        Ended::of(&mut self.named_command(n, arguments))
    }

    pub(crate) fn spawn(&self, n: usize, arguments: &[&str]) -> Process {
        let log =
            self.servers.folder.join(format!("log-{}", self.logs.fetch_add(1, Ordering::Relaxed)));
        Process::spawn(&mut self.named_command(n, arguments), log)
    }

    /// A daemon whose timer never fires in a test, so that it shows what prompts a pass.
    pub(crate) fn daemon(&self, n: usize) -> Process {
        self.spawn(n, &["-run-reclaim-daemon", "-reclaim-interval=1h"])
    }

    /// A [`Self::daemon`] that has made its first pass and found nothing to do.
    pub(crate) fn idle_daemon(&self, n: usize) -> Process {
        let mut daemon = self.daemon(n);
        await_log(&mut daemon, "no dead peer is listed");
        daemon
    }
}
