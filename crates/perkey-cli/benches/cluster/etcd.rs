//! etcd and Kubernetes, beside `etcdctl lock` and a bare write.

use perkey_claim::Store;
use perkey_testing::{ApiServer, Etcd};
use serde_json::json;

use crate::{Bench, compare_calls, compare_commands, run};

pub(crate) fn measure(bench: &Bench) {
    let runtime = &bench.runtime;
    let etcd = Etcd::builder().durable().start();
    let lock = || run(etcd.etcdctl().args(["lock", "k", "/bin/true"]));
    let on_etcd = || run(&mut bench.perkey_run(&etcd.store_address()));
    compare_commands("etcd", "`etcdctl lock`", [&lock, &on_etcd]);
    let store = runtime.block_on(Store::open(etcd.store_address())).unwrap();
    let put = runtime.block_on(put::connect(etcd.address()));
    let bare = || runtime.block_on(put::put(&put));
    compare_calls("etcd", "one put", [&bare, &|| bench.claim_and_release(&store)]);
    bench.measure_waiting("etcd", &[("PERKEY_STORE", etcd.store_address().as_ref())]);

    let api = ApiServer::start_on(Etcd::builder().durable().program("etcd-3.5").start());
    let kubeconfig = api.admin().kubeconfig();
    let on_kubernetes = || run(bench.perkey_run("k8s://default").env("KUBECONFIG", &kubeconfig));
    compare_commands("Kubernetes", "`etcdctl lock`", [&lock, &on_kubernetes]);
    let store = runtime.block_on(Store::builder("k8s://").kubeconfig(&kubeconfig).open()).unwrap();
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    api.post(leases, &json!({"metadata": {"name": "bare"}}));
    let bare = || {
        api.patch(
            &format!("{leases}/bare"),
            &json!({"spec": {"holderIdentity": fastrand::u64(..).to_string()}}),
        );
    };
    compare_calls("Kubernetes", "one Lease write", [&bare, &|| bench.claim_and_release(&store)]);
    let variables =
        [("PERKEY_STORE", "k8s://default".as_ref()), ("KUBECONFIG", kubeconfig.as_ref())];
    bench.measure_waiting("Kubernetes", &variables);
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
