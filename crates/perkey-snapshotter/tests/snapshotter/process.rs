//! Starting, checking the configuration, and stopping.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;

use perkey_testing::{
    Certificates, Process, Scratch, Signal, eventually, eventually_some, free_port,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use crate::lab::grpc::{Client, field, replies};
use crate::lab::{Lab, get, http_client, program};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/snapshotter/config.toml");

async fn exit_code(process: &mut Process) -> Option<i32> {
    eventually_some("the program ends", async || process.exit_status()).await.code()
}

/// Starts the program, which must fail, and returns its log.
async fn refusal(config: &Path) -> String {
    let folder = Scratch::new();
    let mut process = Process::spawn(program().arg("--config").arg(config), folder.join("log"));
    assert_eq!(exit_code(&mut process).await, Some(1));
    process.log()
}

#[test]
fn example_passes_the_check_with_every_spelling_of_the_flag() {
    let joined = [format!("-config={EXAMPLE}"), format!("--config={EXAMPLE}")];
    for flag in [&["-config", EXAMPLE][..], &["--config", EXAMPLE], &[&joined[0]], &[&joined[1]]] {
        let output = program().args(flag).arg("--check-config").output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        assert!(String::from_utf8(output.stdout).unwrap().contains("http://127.0.0.1:10001"));
    }
}

#[test]
fn check_names_the_cause_of_a_bad_file() {
    let (folder, example) = (Scratch::new(), fs::read_to_string(EXAMPLE).unwrap());
    for (contents, code, message) in [
        (None, 1, "No such file"),
        (Some("a = 1\nb = \n".into()), 1, "line 2 (b) is not valid TOML"),
        (Some("\0a\0=\x001".into()), 1, "save it as UTF-8"),
        (Some(String::new()), 1, "snapshotter.proxy.address.resolver.type is missing"),
        (
            Some(example.replace("\"5s\"", "5")),
            1,
            "snapshotter.dialer.timeout: expected a duration",
        ),
        (
            Some(example.replace("address = \"http", "adress = \"http")),
            1,
            "unknown key snapshotter.proxy.address.resolver.adress",
        ),
        (
            Some(example.replace("retry_interval", "retry")),
            0,
            "unknown key snapshotter.dialer.retry is ignored",
        ),
    ] {
        let path = contents
            .map_or(folder.join("missing"), |contents: String| folder.write("config", contents));
        let output = program().arg("--check-config").arg("--config").arg(path).output().unwrap();
        assert!(
            output.status.code() == Some(code)
                && String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn socket_is_replaced_after_a_crash_but_not_while_in_use() {
    let mut lab = Lab::start(&["metrics.enable = false"]).await;
    let _vm = lab.vm("a");
    assert!(refusal(&lab.config).await.contains("another program is listening there"));
    Client::new(&lab.socket).stat("a").await.unwrap();

    lab.process.kill();
    assert!(lab.socket.exists());
    let systemd = UnixDatagram::bind(lab.folder.join("notify")).unwrap();
    let mut command = program();
    command.arg("-config").arg(&lab.config).env("NOTIFY_SOCKET", lab.folder.join("notify"));
    let mut second = Lab::launch(&mut command, lab.folder.join("second.log")).await;
    Client::new(&lab.socket).stat("a").await.unwrap();
    let mut state = [0; 7];
    systemd.set_read_timeout(Some(perkey_testing::PATIENCE)).unwrap();
    assert_eq!((systemd.recv(&mut state).unwrap(), &state), (7, b"READY=1"));

    second.kill();
    fs::remove_file(&lab.socket).unwrap();
    fs::write(&lab.socket, "precious").unwrap();
    assert!(refusal(&lab.config).await.contains("something other than a socket"));
    assert_eq!(fs::read_to_string(&lab.socket).unwrap(), "precious");
}

#[tokio::test]
async fn busy_discovery_port_is_named_and_leaves_no_socket() {
    let lab = Lab::start(&[]).await;
    let config = fs::read_to_string(&lab.config).unwrap().replace("demux.sock", "second.sock");
    assert!(
        refusal(&lab.folder.write("second.toml", config))
            .await
            .contains("snapshotter.metrics.service_discovery_port")
    );
    assert!(!lab.folder.join("run/second.sock").exists());
}

#[tokio::test]
async fn listener_can_be_tcp() {
    let address = format!("127.0.0.1:{}", free_port());
    let lab =
        Lab::start(&["listener.type = 'tcp'", &format!("listener.address = '{address}'")]).await;
    let _vm = lab.vm("a");
    let client = Client::through(move || {
        let address = address.clone();
        Box::pin(async move {
            let (mut tcp, (near, mut far)) =
                (tokio::net::TcpStream::connect(address).await?, tokio::net::UnixStream::pair()?);
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut tcp, &mut far).await });
            Ok(near)
        })
    });
    client.stat("a").await.unwrap();
}

#[tokio::test]
async fn listener_can_be_an_abstract_socket() {
    let name = format!("perkey-test-{}", std::process::id());
    let lab = Lab::start(&[&format!("listener.address = '@{name}'")]).await;
    let _vm = lab.vm("a");
    Client::new(format!("\0{name}").as_ref()).stat("a").await.unwrap();
}

#[tokio::test]
async fn resolver_can_be_https_under_a_path_and_must_be_trusted() {
    let (certificates, listener) =
        (Certificates::generate(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = format!(
        "proxy.address.resolver.address = 'https://{}/base/'",
        listener.local_addr().unwrap()
    );
    let mut lab = Lab::start(&["metrics.enable = false"]).await;
    let plain = format!("proxy.address.resolver.address = 'http://{}'", lab.resolver.address);
    fs::write(&lab.config, fs::read_to_string(&lab.config).unwrap().replace(&plain, &address))
        .unwrap();
    // Installs the provider of cryptography.
    drop(http_client());
    let chain = vec![CertificateDer::from_pem_file(&certificates.server).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&certificates.server_key).unwrap();
    let tls = Arc::new(
        ServerConfig::builder_with_provider(Arc::clone(CryptoProvider::get_default().unwrap()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap(),
    );
    let resolver = std::thread::spawn(move || {
        [(); 2].map(|()| {
            let connection = ServerConnection::new(Arc::clone(&tls)).unwrap();
            let mut stream =
                BufReader::new(StreamOwned::new(connection, listener.accept().unwrap().0));
            let request = stream.by_ref().lines().next().and_then(Result::ok);
            let _ = stream.get_mut().write_all(b"HTTP/1.1 404 X\r\ncontent-length: 0\r\n\r\n");
            request
        })
    });

    let stranger = Certificates::generate();
    for (log, authority, expected) in
        [("1", &stranger.authority, "certificate"), ("2", &certificates.authority, "no such VM")]
    {
        lab.process.kill();
        let mut command = program();
        command
            .arg("-config")
            .arg(&lab.config)
            .env("SSL_CERT_FILE", authority)
            .env_remove("SSL_CERT_DIR");
        lab.process = Lab::launch(&mut command, lab.folder.join(log)).await;
        let status = Client::new(&lab.socket).stat("a").await.unwrap_err();
        assert!(status.message().contains(expected), "{status}");
    }
    assert_eq!(
        resolver.join().unwrap(),
        [None, Some("GET /base/address?namespace=a HTTP/1.1".into())]
    );
}

#[tokio::test]
async fn sigpipe_and_rude_clients_do_not_end_it() {
    let mut lab = Lab::start(&[]).await;
    lab.process.signal(Signal::PIPE);
    for greeting in ["", "GET / HTTP/1.1\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
        let _ = tokio::net::UnixStream::connect(&lab.socket)
            .await
            .unwrap()
            .write_all(greeting.as_bytes())
            .await;
    }
    lab.cached_vm("a").await;
    assert_eq!(lab.process.exit_status(), None);
}

#[tokio::test]
async fn signal_drains_calls_and_closes_everything() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT] {
        let mut lab = Lab::start(&[]).await;
        let (vm, port, finish) =
            (lab.cached_vm("a").await, lab.proxy_port().await, Arc::new(Notify::new()));
        let told = Arc::clone(&finish);
        vm.on("Usage", move |_| {
            let told = Arc::clone(&told);
            async move {
                told.notified().await;
                Ok(replies(vec![field(1, "done")]))
            }
        });
        let _idle = tokio::net::UnixStream::connect(&lab.socket).await.unwrap();
        let call = lab.client.start("Usage", "a");
        eventually("the call has arrived", async || vm.calls("Usage").len() == 1).await;

        lab.process.signal(signal);
        eventually("the socket is removed", async || !lab.socket.exists()).await;
        finish.notify_one();
        assert_eq!(call.await.unwrap().unwrap(), [field(1, "done")]);
        assert_eq!(exit_code(&mut lab.process).await, Some(0));
        assert!(
            lab.process.log().contains("msg=\"stopped\"") && get(port, "/metrics").await.is_err()
        );
    }
}

#[tokio::test]
async fn second_signal_cuts_off_a_hung_call() {
    let mut lab = Lab::start(&[]).await;
    let vm = lab.vm("a");
    vm.hang("Stat");
    let call = lab.client.start("Stat", "a");
    eventually("the call has arrived", async || vm.calls("Stat").len() == 1).await;
    lab.process.signal(Signal::TERM);
    eventually("the socket is removed", async || !lab.socket.exists()).await;
    lab.process.signal(Signal::TERM);
    assert_eq!(exit_code(&mut lab.process).await, Some(0));
    assert!(call.await.unwrap().is_err() && lab.process.log().contains("on a second signal"));
}
