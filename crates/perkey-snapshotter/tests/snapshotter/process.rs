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

use crate::fixture::grpc::{Client, field, replies};
use crate::fixture::{Fixture, get, http_client, program};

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
    let keys = |count| (0..count).map(|n| format!("k{n} = 1\n")).collect::<String>();
    for (contents, code, message) in [
        (None, 1, "No such file"),
        (Some("a = 1\nb = \n".into()), 1, "line 2 (b) is not valid TOML"),
        (Some("\0a\0=\x001".into()), 1, "save it as UTF-8"),
        (Some(format!("[{}]\n{}", "t".repeat(400_000), keys(50_000))), 1, "longer than 256 bytes"),
        (Some(keys(1001)), 1, "more than 1000 keys"),
        (Some("#".repeat((1 << 20) + 1)), 1, "larger than 1 MiB"),
        (Some(format!("a = {}", "[".repeat(500_000))), 1, "line 1 (a) is not valid TOML"),
        (Some(format!("{}a = 1", "a.".repeat(400_000))), 1, "is not valid TOML"),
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

#[test]
fn huge_file_is_refused() {
    let folder = Scratch::new();
    let config = folder.write(
        "config",
        format!(
            "[snapshotter]\nlistener.address = {:?}\n\
             proxy.address.resolver = {{ type = 'http', address = 'https://127.0.0.1:{}' }}",
            folder.join("sock"),
            free_port()
        ),
    );
    let huge = folder.join("huge");
    fs::File::create(&huge).unwrap().set_len(1 << 36).unwrap();
    for (config, variable, path, message) in [
        (&huge, "SSL_CERT_FILE", &*huge, "larger than 1 MiB"),
        (&config, "SSL_CERT_FILE", &huge, "over 16 MiB"),
        (&config, "SSL_CERT_DIR", folder.path(), "over 16 MiB"),
    ] {
        let output = program().arg("--config").arg(config).env(variable, path).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
    }
}

#[test]
fn unit_is_restarted_for_as_long_as_it_fails() {
    let unit = include_str!("../../../../deploy/snapshotter/perkey-snapshotter.service");
    // systemd reads the start limit only under [Unit].
    let (unit, service) = unit.split_once("[Service]").unwrap();
    assert!(
        unit.contains("\nStartLimitIntervalSec=0\n") && service.contains("\nRestart=on-failure\n")
    );
}

#[tokio::test]
async fn socket_is_replaced_after_a_crash_but_not_while_in_use() {
    let mut fixture = Fixture::start(&["metrics.enable = false"]).await;
    let _vm = fixture.vm("a");
    assert!(refusal(&fixture.config).await.contains("another program is listening there"));
    Client::new(&fixture.socket).stat("a").await.unwrap();

    fixture.process.kill();
    assert!(fixture.socket.exists());
    let systemd = UnixDatagram::bind(fixture.folder.join("notify")).unwrap();
    let mut command = program();
    command.arg("-config").arg(&fixture.config).env("NOTIFY_SOCKET", fixture.folder.join("notify"));
    let mut second = Fixture::launch(&mut command, fixture.folder.join("second.log")).await;
    Client::new(&fixture.socket).stat("a").await.unwrap();
    let mut state = [0; 7];
    systemd.set_read_timeout(Some(perkey_testing::PATIENCE)).unwrap();
    assert_eq!((systemd.recv(&mut state).unwrap(), &state), (7, b"READY=1"));

    second.kill();
    fs::remove_file(&fixture.socket).unwrap();
    fs::write(&fixture.socket, "precious").unwrap();
    assert!(refusal(&fixture.config).await.contains("something other than a socket"));
    assert_eq!(fs::read_to_string(&fixture.socket).unwrap(), "precious");
}

#[tokio::test]
async fn busy_discovery_port_is_named_and_leaves_no_socket() {
    let fixture = Fixture::start(&[]).await;
    let config = fs::read_to_string(&fixture.config).unwrap().replace("demux.sock", "second.sock");
    assert!(
        refusal(&fixture.folder.write("second.toml", config))
            .await
            .contains("snapshotter.metrics.service_discovery_port")
    );
    assert!(!fixture.folder.join("run/second.sock").exists());
}

#[tokio::test]
async fn listener_can_be_tcp() {
    let address = format!("127.0.0.1:{}", free_port());
    let fixture =
        Fixture::start(&["listener.type = 'tcp'", &format!("listener.address = '{address}'")])
            .await;
    let _vm = fixture.vm("a");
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
    let fixture = Fixture::start(&[&format!("listener.address = '@{name}'")]).await;
    let _vm = fixture.vm("a");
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
    let mut fixture = Fixture::start(&["metrics.enable = false"]).await;
    let plain = format!("proxy.address.resolver.address = 'http://{}'", fixture.resolver.address);
    fs::write(
        &fixture.config,
        fs::read_to_string(&fixture.config).unwrap().replace(&plain, &address),
    )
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
        fixture.process.kill();
        let mut command = program();
        command
            .arg("-config")
            .arg(&fixture.config)
            .env("SSL_CERT_FILE", authority)
            .env_remove("SSL_CERT_DIR");
        fixture.process = Fixture::launch(&mut command, fixture.folder.join(log)).await;
        let status = Client::new(&fixture.socket).stat("a").await.unwrap_err();
        assert!(status.message().contains(expected), "{status}");
    }
    assert_eq!(
        resolver.join().unwrap(),
        [None, Some("GET /base/address?namespace=a HTTP/1.1".into())]
    );
}

#[tokio::test]
async fn sigpipe_and_rude_clients_do_not_end_it() {
    let mut fixture = Fixture::start(&[]).await;
    fixture.process.signal(Signal::PIPE);
    for greeting in ["", "GET / HTTP/1.1\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
        let _ = tokio::net::UnixStream::connect(&fixture.socket)
            .await
            .unwrap()
            .write_all(greeting.as_bytes())
            .await;
    }
    fixture.cached_vm("a").await;
    assert_eq!(fixture.process.exit_status(), None);
}

#[tokio::test]
async fn signal_drains_calls_and_closes_everything() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT] {
        let mut fixture = Fixture::start(&[]).await;
        let (vm, port, finish) =
            (fixture.cached_vm("a").await, fixture.proxy_port().await, Arc::new(Notify::new()));
        let told = Arc::clone(&finish);
        vm.on("Usage", move |_| {
            let told = Arc::clone(&told);
            async move {
                told.notified().await;
                Ok(replies(vec![field(1, "done")]))
            }
        });
        let _idle = tokio::net::UnixStream::connect(&fixture.socket).await.unwrap();
        let call = fixture.client.start("Usage", "a");
        eventually("the call has arrived", async || vm.calls("Usage").len() == 1).await;

        fixture.process.signal(signal);
        eventually("the socket is removed", async || !fixture.socket.exists()).await;
        finish.notify_one();
        assert_eq!(call.await.unwrap().unwrap(), [field(1, "done")]);
        assert_eq!(exit_code(&mut fixture.process).await, Some(0));
        assert!(
            fixture.process.log().contains("msg=\"stopped\"")
                && get(port, "/metrics").await.is_err()
        );
    }
}

#[tokio::test]
async fn second_signal_cuts_off_a_hung_call() {
    let mut fixture = Fixture::start(&[]).await;
    let vm = fixture.vm("a");
    vm.hang("Stat");
    let call = fixture.client.start("Stat", "a");
    eventually("the call has arrived", async || vm.calls("Stat").len() == 1).await;
    fixture.process.signal(Signal::TERM);
    eventually("the socket is removed", async || !fixture.socket.exists()).await;
    fixture.process.signal(Signal::TERM);
    assert_eq!(exit_code(&mut fixture.process).await, Some(0));
    assert!(call.await.unwrap().is_err() && fixture.process.log().contains("on a second signal"));
}
