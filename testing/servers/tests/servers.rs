//! The test servers do what other crates' tests count on.
#![allow(clippy::unwrap_used)]

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use perkey_testing::{
    ApiServer, Etcd, PATIENCE, Process, Proxy, Scratch, free_address, wait_for, wait_until,
};

/// A proxy to a server that echoes lines and reports each one.
fn echo() -> (Proxy, mpsc::Receiver<String>) {
    let listener = TcpListener::bind(free_address()).unwrap();
    let proxy = Proxy::start(listener.local_addr().unwrap());
    let (report, heard) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let report = report.clone();
            std::thread::spawn(move || {
                for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                    let _ = (&stream).write_all(line.as_bytes());
                    let _ = report.send(line);
                }
            });
        }
    });
    (proxy, heard)
}

/// The next byte; `Ok(None)` at the end of the stream.
fn receive(mut stream: &TcpStream, within: Duration) -> Result<Option<u8>, ErrorKind> {
    stream.set_read_timeout(Some(within)).unwrap();
    let mut byte = [0];
    stream
        .read(&mut byte)
        .map(|length| (length == 1).then_some(byte[0]))
        .map_err(|error| error.kind())
}

fn connect(proxy: &Proxy) -> TcpStream {
    let mut stream = TcpStream::connect(proxy.address()).unwrap();
    stream.write_all(b"0\n").unwrap();
    assert_eq!(receive(&stream, PATIENCE), Ok(Some(b'0')));
    stream
}

const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn dropped_traffic_arrives_after_the_heal() {
    let (proxy, _heard) = echo();
    let mut stream = connect(&proxy);
    proxy.drop_traffic();
    stream.write_all(b"a\n").unwrap();
    assert_eq!(receive(&stream, MOMENT), Err(ErrorKind::WouldBlock));
    proxy.heal();
    assert_eq!(receive(&stream, PATIENCE), Ok(Some(b'a')));
}

#[test]
fn request_whose_reply_is_lost_reaches_the_server() {
    let faults: [fn(&Proxy); 2] = [Proxy::lose_replies, |proxy| proxy.lose_reply_to("a")];
    for fault in faults {
        let (proxy, heard) = echo();
        let mut stream = connect(&proxy);
        fault(&proxy);
        stream.write_all(b"a\n").unwrap();
        assert_eq!(heard.iter().take(2).collect::<Vec<_>>(), ["0", "a"]);
        wait_until("the loss", || proxy.lost_replies() == 1);
        proxy.heal();
        assert_eq!(receive(&stream, PATIENCE), Ok(None));
    }
}

#[test]
fn delay_applies_in_both_directions() {
    let (proxy, _heard) = echo();
    proxy.delay(MOMENT);
    let started = Instant::now();
    connect(&proxy);
    assert!(started.elapsed() >= 2 * MOMENT);
}

#[test]
fn cut_and_strand_spare_new_connections_and_refuse_does_not() {
    let (proxy, _heard) = echo();
    let first = connect(&proxy);
    proxy.cut();
    assert_eq!(receive(&first, PATIENCE), Ok(None));
    let mut second = connect(&proxy);
    proxy.strand();
    second.write_all(b"a\n").unwrap();
    connect(&proxy);
    assert_eq!(receive(&second, MOMENT), Err(ErrorKind::WouldBlock));
    proxy.refuse();
    assert_eq!(receive(&TcpStream::connect(proxy.address()).unwrap(), PATIENCE), Ok(None));
}

fn runs(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn killed_test_leaves_no_process_or_folder() {
    if std::env::var_os("PERKEY_TEST_VICTIM").is_some() {
        let folder = Scratch::new();
        let server = Process::spawn(Command::new("sleep").arg("600"), folder.join("log"));
        println!("\nstarted {} {} .", server.id(), folder.path().display());
        loop {
            std::thread::park();
        }
    }
    let folder = Scratch::new();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["killed_test_leaves", "--nocapture"]).env("PERKEY_TEST_VICTIM", "1");
    let mut victim = Process::spawn(&mut command, folder.join("log"));
    let line = wait_for("the victim", || {
        Some(victim.log().split_once("started ")?.1.split_once(" .")?.0.to_owned())
    });
    let (pid, path) = line.split_once(' ').unwrap();
    assert!(runs(pid) && Path::new(path).exists());
    victim.kill();
    wait_until("the clean-up", || !runs(pid) && !Path::new(path).exists());
}

#[test]
#[ignore = "needs etcd"]
fn three_members_outlive_their_leader_and_a_restart() {
    let mut etcd = Etcd::builder().members(3).client_certificates().start();
    etcd.ctl(&["put", "a", "kept"]);
    let first = etcd.leader();
    etcd.kill(first);
    assert_ne!(etcd.leader(), first);
    etcd.restart();
    etcd.compact();
    assert_eq!(etcd.ctl(&["get", "a", "--print-value-only"]), "kept\n");
}

#[test]
#[ignore = "needs kube-apiserver"]
fn api_server_applies_roles_and_counts_requests() {
    let api = ApiServer::start();
    let namespace = api.namespace();
    let manifest = "
# A comment before the first document.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: worker}
subjects: [{kind: ServiceAccount, name: worker}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: worker}
rules: [{apiGroups: [''], resources: [pods], verbs: [list]}]
";
    api.apply_in(&namespace, manifest);
    let account = api.service_account(&namespace, "worker");
    assert!(std::fs::read_to_string(account.kubeconfig()).unwrap().contains(account.token()));
    let review = serde_json::json!({"spec": {"token": account.token()}});
    let user = &api.post("/apis/authentication.k8s.io/v1/tokenreviews", &review)["status"]["user"]
        ["username"];
    let access = serde_json::json!({"namespace": namespace, "verb": "list", "resource": "pods"});
    let review = serde_json::json!({"spec": {"user": user, "resourceAttributes": access}});
    assert_eq!(
        api.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)["status"]["allowed"],
        true
    );

    api.get(&format!("/api/v1/namespaces/{namespace}/pods"));
    assert_eq!(
        api.count_requests(|r| r.user == "admin" && r.verb == "list" && r.resource == "pods"),
        1
    );
}
