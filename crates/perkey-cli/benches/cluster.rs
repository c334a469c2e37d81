//! `perkey run` and the library on etcd, beside `etcdctl lock` and a bare put, and the same on Kubernetes.
//!
//! The subjects take turns, so that all meet the same machine. `PERKEY_BIN` names another build of perkey to measure.
#![allow(clippy::unwrap_used)]

mod turns;

use std::process::{Command, Stdio};
use std::time::Duration;

use perkey_claim::Store;
use perkey_testing::{ApiServer, Etcd};
use serde_json::json;

use crate::turns::medians;

const SINGLE_RUNS: usize = 200;
const WARM_CLAIMS: usize = 1000;
const CONTENDERS: u32 = 8;
const RUNS_EACH: u32 = 15;
const ROUNDS: usize = 5;

fn main() {
    let perkey = std::env::var("PERKEY_BIN").unwrap_or(env!("CARGO_BIN_EXE_perkey").into());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let claim_and_release = |store: &Store| {
        runtime.block_on(async { store.claim("warm").acquire().await?.release().await }).unwrap();
    };
    let perkey_run = |store: &str| {
        let mut command = Command::new(&perkey);
        command.args(["run", "-q", "--store", store, "k", "--", "/bin/true"]);
        command
    };
    println!("| Case | Baseline | perkey | Ratio | Target |\n|---|---|---|---|---|");

    let etcd = Etcd::builder().durable().start();
    let lock = || {
        let mut command = etcd.etcdctl();
        run(command.args(["lock", "k", "/bin/true"]));
    };
    let on_etcd = || run(&mut perkey_run(&etcd.store_address()));
    compare_commands("etcd", [&lock, &on_etcd], "at least 2.5");
    let store = runtime.block_on(Store::open(etcd.store_address())).unwrap();
    let put = runtime.block_on(put::connect(etcd.address()));
    let bare = || runtime.block_on(put::put(&put));
    compare_calls("etcd", "one put", [&bare, &|| claim_and_release(&store)], "at most 2.5");

    let api = ApiServer::start_on(Etcd::builder().durable().program("etcd-3.5").start());
    let kubeconfig = api.admin().kubeconfig();
    let on_kubernetes = || run(perkey_run("k8s://default").env("KUBECONFIG", &kubeconfig));
    compare_commands("Kubernetes", [&lock, &on_kubernetes], "none");
    let store = runtime.block_on(Store::builder("k8s://").kubeconfig(&kubeconfig).open()).unwrap();
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    api.post(leases, &json!({"metadata": {"name": "bare"}}));
    let bare = || {
        api.patch(
            &format!("{leases}/bare"),
            &json!({"spec": {"holderIdentity": fastrand::u64(..).to_string()}}),
        );
    };
    compare_calls("Kubernetes", "one Lease write", [&bare, &|| claim_and_release(&store)], "none");
}

fn run(command: &mut Command) {
    // Without cargo's library path, which would slow every start.
    command.env_remove("LD_LIBRARY_PATH").stdout(Stdio::null());
    assert!(command.status().unwrap().success(), "{command:?} failed");
}

fn compare_commands(store: &str, tools: [&(dyn Fn() + Sync); 2], target: &str) {
    let [lock, perkey] = medians(SINGLE_RUNS, tools, |tool| tool()).map(milliseconds);
    let ratio = lock / perkey;
    println!(
        "| {store}: one uncontended run | `etcdctl lock` {lock:.1} ms | {perkey:.1} ms | {ratio:.2} times as fast | {target} |"
    );
    let contend = |tool: &(dyn Fn() + Sync)| {
        std::thread::scope(|threads| {
            for _ in 0..CONTENDERS {
                threads.spawn(|| (0..RUNS_EACH).for_each(|_| tool()));
            }
        });
    };
    let rate = |time: Duration| f64::from(CONTENDERS * RUNS_EACH) / time.as_secs_f64();
    let [lock, perkey] = medians(ROUNDS, tools, contend).map(rate);
    let ratio = perkey / lock;
    println!(
        "| {store}: eight contenders | `etcdctl lock` {lock:.0} runs/s | {perkey:.0} runs/s | {ratio:.2} times the rate | {target} |"
    );
}

fn compare_calls(store: &str, baseline: &str, calls: [&dyn Fn(); 2], target: &str) {
    let [write, claim] = medians(WARM_CLAIMS, calls, |call| call()).map(milliseconds);
    let ratio = claim / write;
    println!(
        "| {store}: warm claim and release | {baseline} {write:.2} ms | {claim:.2} ms | {ratio:.2} times the time | {target} |"
    );
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// One put over gRPC, through the same stack as the library's calls.
mod put {
    use http_body_util::{BodyExt, Full};
    use hyper::body::Bytes;
    use hyper::client::conn::http2::{SendRequest, handshake};
    use hyper_util::rt::{TokioExecutor, TokioIo};

    /// A gRPC frame with `PutRequest { key: "k", value: "v" }`.
    const PUT: &[u8] = b"\0\0\0\0\x06\x0a\x01k\x12\x01v";

    pub(crate) async fn connect(address: std::net::SocketAddr) -> SendRequest<Full<Bytes>> {
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, driver) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(driver);
        sender
    }

    pub(crate) async fn put(sender: &SendRequest<Full<Bytes>>) {
        let request = hyper::Request::post("http://127.0.0.1/etcdserverpb.KV/Put");
        let request = request.header("content-type", "application/grpc").body(PUT.into()).unwrap();
        let reply = sender.clone().send_request(request).await.unwrap().collect().await.unwrap();
        assert_eq!(reply.trailers().unwrap()["grpc-status"], "0");
    }
}
