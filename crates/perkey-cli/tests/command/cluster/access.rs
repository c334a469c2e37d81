//! Credentials, from flags and from the environment.

use std::path::Path;

use perkey_testing::{ApiServer, Etcd};

use super::server::RBAC;
use crate::sandbox::Sandbox;

#[test]
#[ignore = "needs etcd"]
fn etcd_takes_flags_and_etcdctls_variables_and_shows_no_secret() {
    let etcd = Etcd::builder().client_certificates().flag("--bcrypt-cost=4").start();
    etcd.require_login("worker", "hunter2", "/perkey/");
    let (sandbox, files, store) = (Sandbox::new(), etcd.certificates(), etcd.store_address());
    let [ca, cert, key] =
        [&files.authority, &files.client, &files.client_key].map(|path| path.display());
    let tls = format!("ETCDCTL_CACERT={ca} ETCDCTL_CERT={cert} ETCDCTL_KEY={key}");
    let flags = format!("--store {store} --etcd-cacert {ca} --etcd-cert {cert} --etcd-key {key}");
    let endpoints = format!("ETCDCTL_ENDPOINTS=https://{} PERKEY_STORE=etcd://", etcd.address());
    let login = "ETCDCTL_USER=worker ETCDCTL_PASSWORD=hunter2";
    let plain = format!("etcd://{}", etcd.address());
    for (line, code, says) in [
        (format!("perkey run {flags} --etcd-user worker:hunter2 --once a -- true"), 0, ""),
        (format!("{tls} {endpoints} {login} perkey run --once a -- true"), 0, "already done"),
        (format!("{tls} {endpoints} {login} perkey run b -- perkey ls --json"), 0, ""),
        (format!("{login} perkey run --help"), 0, ""),
        (
            format!("perkey ls {flags} --etcd-user worker --etcd-password hunter3"),
            69,
            "wrong user name or password",
        ),
        (format!("{tls} {login} perkey ls --store {store}/other"), 69, "permission denied"),
        (
            format!("{login} perkey ls --store {store} --etcd-cacert {cert}"),
            69,
            "certificate is not trusted",
        ),
        (format!("{login} perkey ls --store {store} --etcd-cacert {ca}"), 69, "client certificate"),
        (format!("perkey ls --store {store} --etcd-cacert /dev/zero"), 69, "over 16 MiB"),
        (format!("perkey ls {flags} --etcd-user worker"), 2, "no password"),
        (format!("perkey ls --store {store} --etcd-cert {cert}"), 2, "--etcd-key"),
        (format!("{tls} {login} perkey ls --store {plain}"), 2, "write etcds://"),
        (format!("perkey ls --store etcd://worker:hunter2@{}", etcd.address()), 2, "user name"),
    ] {
        let ended = sandbox.run(&format!("env {line}"));
        assert!(!format!("{:?}", ended.is(code, says)).contains("hunter"), "{ended:?}");
    }
    let stored = etcd.ctl(&["--user=root:root", "get", "--prefix", "/"]);
    assert!(stored.contains("success:a") && !stored.contains("hunter"), "{stored}");
}

#[test]
fn etcdctls_variables_do_not_disturb_a_folder() {
    Sandbox::new()
        .run("env ETCDCTL_CERT=x ETCDCTL_CACERT= ETCDCTL_USER=me perkey run k -- true")
        .is(0, "");
}

#[test]
fn kubernetes_without_credentials_says_what_to_set() {
    Sandbox::new().run("perkey run --store k8s:// k -- true").is(69, "set KUBECONFIG");
}

#[test]
#[ignore = "needs kube-apiserver and mount namespaces"]
fn pod_uses_its_own_account_and_namespace() {
    let (api, sandbox) = (ApiServer::shared(), Sandbox::new());
    let namespace = api.namespace();
    std::fs::create_dir(sandbox.path("account")).unwrap();
    std::fs::copy(api.authority(), sandbox.path("account/ca.crt")).unwrap();
    std::fs::write(sandbox.path("account/namespace"), &namespace).unwrap();
    let token = api.service_account(&namespace, "perkey").token().to_owned();
    std::fs::write(sandbox.path("account/token"), &token).unwrap();
    let pod = format!(
        "env KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT={} PERKEY_STORE=k8s:// unshare -rm sh -ec '\
         mount -t tmpfs none /var/run; mkdir -p /var/run/secrets/kubernetes.io; \
         cp -r account /var/run/secrets/kubernetes.io/serviceaccount; perkey run --once k -- true'",
        api.address().port()
    );
    assert!(!sandbox.run(&pod).is(69, "permission denied").stderr.contains(&token));
    api.apply_in(&namespace, RBAC);
    sandbox.run(&pod).is(0, "");
    sandbox.run(&pod).is(0, &format!("in k8s://{namespace} was already done"));
}

/// Saves `file` again as a Windows editor would: with a byte order mark and CRLF.
fn resaved(sandbox: &Sandbox, file: &Path, text: impl Fn(String) -> String) -> String {
    let copy = sandbox.path(&format!("saved-{}", file.file_name().unwrap().display()));
    let text = text(std::fs::read_to_string(file).unwrap()).replace('\n', "\r\n");
    std::fs::write(&copy, format!("\u{feff}{text}")).unwrap();
    copy.display().to_string()
}

#[test]
#[ignore = "needs etcd and kube-apiserver"]
fn credentials_saved_on_windows_work() {
    let (sandbox, etcd) = (Sandbox::new(), Etcd::builder().client_certificates().start());
    let files = etcd.certificates();
    let [ca, cert, key] = [&files.authority, &files.client, &files.client_key]
        .map(|file| resaved(&sandbox, file, |text| text));
    let flags = format!("--etcd-cacert {ca} --etcd-cert {cert} --etcd-key {key}");
    sandbox
        .run(&format!("perkey run --store {} {flags} k -- true", etcd.store_address()))
        .is(0, "");

    let api = ApiServer::shared();
    let kubeconfig = api.admin().in_namespace(&api.namespace()).kubeconfig();
    let kubeconfig = resaved(&sandbox, &kubeconfig, |text| text.replace(",\"", ",\n  \""));
    sandbox
        .run(&format!("env KUBECONFIG={kubeconfig} perkey run --store k8s:// k -- true"))
        .is(0, "");
}
