//! A real kube-apiserver with RBAC and an audit log, on an etcd of its own. No controller or kubelet runs.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use ureq::http::Request;

use crate::{
    Certificates, Etcd, PATIENCE, Process, Proxy, Scratch, free_address, http, wait_until,
};

/// A request is logged before it is served, so one whose reply has arrived is always counted.
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
  - {level: None, users: ['system:apiserver']}
  - {level: Metadata}
";

/// A running Kubernetes API server.
#[derive(Debug)]
pub struct ApiServer {
    /// `None` while the server is down. The first field, so that it stops before its etcd.
    process: Option<Process>,
    etcd: Etcd,
    address: SocketAddr,
    admin_token: String,
    certificates: Certificates,
    agent: ureq::Agent,
    names: AtomicUsize,
    folder: Scratch,
}

impl ApiServer {
    /// Starts a server and waits until it is ready, which takes seconds. Prefer [`shared`](Self::shared).
    pub fn start() -> Self {
        Self::start_on(Etcd::builder().program("etcd-3.5").start())
    }

    /// Starts a server that keeps its data in `etcd`, which must be 3.5: on 3.4, some watches stall.
    pub fn start_on(etcd: Etcd) -> Self {
        let folder = Scratch::new();
        let certificates = Certificates::generate();
        let signer = rcgen::KeyPair::generate().expect("generate a key");
        folder.write("accounts.key", signer.serialize_pem());
        folder.write("accounts.pub", signer.public_key_pem());
        folder.write("audit.yaml", AUDIT_POLICY);
        let admin_token =
            format!("admin-{}", folder.path().file_name().unwrap_or_default().display());
        folder.write("tokens.csv", format!("{admin_token},admin,admin,system:masters\n"));
        let mut server = Self {
            process: None,
            etcd,
            address: free_address(),
            admin_token,
            agent: http::agent(Some(&certificates), false, PATIENCE),
            certificates,
            names: AtomicUsize::new(0),
            folder,
        };
        server.restart();
        server
    }

    /// One server for all tests of this process. Each should work in a [`namespace`](Self::namespace) of its own.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<ApiServer> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// Kills the server. Its data stays.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, then starts it with its data and port.
    pub fn restart(&mut self) {
        self.kill();
        let members: Vec<_> =
            self.etcd.addresses().iter().map(|at| format!("http://{at}")).collect();
        let mut command = Command::new("kube-apiserver");
        // Go's default spends much of the start on collecting garbage.
        command.current_dir(self.folder.path()).env("GOGC", "400");
        command.arg("--tls-cert-file").arg(&self.certificates.server);
        command.arg("--tls-private-key-file").arg(&self.certificates.server_key);
        command.args([
            &format!("--etcd-servers={}", members.join(",")),
            &format!("--secure-port={}", self.address.port()),
            &format!("--service-account-issuer=https://{}", self.address),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            &format!("--client-ca-file={}", self.certificates.authority.display()),
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            // No controller makes the default accounts that this plugin demands of a pod.
            "--disable-admission-plugins=ServiceAccount",
            "--audit-policy-file=audit.yaml",
            "--audit-log-path=audit.log",
            "--audit-log-maxsize=10000",
        ]);
        let mut process = Process::spawn(&mut command, self.folder.join("server.log"));
        for path in ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"] {
            process.wait_ready(|| {
                matches!(self.send("GET", path, "application/json", ""), Ok((200, _)))
            });
        }
        self.process = Some(process);
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The etcd that holds the server's data.
    pub fn etcd(&self) -> &Etcd {
        &self.etcd
    }

    /// The same, to kill or restart.
    pub fn etcd_mut(&mut self) -> &mut Etcd {
        &mut self.etcd
    }

    /// Its certificates. It takes a client's from the same authority.
    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }

    /// The PEM file of the authority that signed the server's certificate.
    pub fn authority(&self) -> &Path {
        &self.certificates.authority
    }

    /// The user `admin`, who may do anything.
    pub fn admin(&self) -> Account<'_> {
        Account {
            server: self,
            address: self.address,
            namespace: "default".to_owned(),
            token: self.admin_token.clone(),
        }
    }

    /// A service account, made if it is missing. The audit log calls it `system:serviceaccount:NAMESPACE:NAME`.
    pub fn service_account(&self, namespace: &str, name: &str) -> Account<'_> {
        let accounts = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
        self.request("POST", &accounts, Some(&json!({"metadata": {"name": name}})));
        let reply = self.post(
            &format!("{accounts}/{name}/token"),
            &json!({"spec": {"expirationSeconds": 86_400}}),
        );
        let token = reply["status"]["token"].as_str().expect("a token").to_owned();
        Account { server: self, address: self.address, namespace: namespace.to_owned(), token }
    }

    /// Makes a new, empty namespace and returns its name.
    pub fn namespace(&self) -> String {
        let name = format!("test-{}", self.names.fetch_add(1, Ordering::Relaxed));
        self.post("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        name
    }

    /// [`apply_in`](Self::apply_in) the namespace `default`.
    pub fn apply(&self, manifest: &str) {
        self.apply_in("default", manifest);
    }

    /// Applies each document of a YAML manifest, refusing unknown fields, and waits until its roles are in force.
    /// Objects that name no namespace go to `namespace`.
    pub fn apply_in(&self, namespace: &str, manifest: &str) {
        let objects: Vec<Value> =
            serde_saphyr::from_multiple(manifest).expect("parse the manifest");
        let objects: Vec<_> = objects.iter().filter(|object| !object.is_null()).collect();
        objects.iter().for_each(|object| self.apply_object(namespace, object));
        if objects.iter().any(|object| text(&object["apiVersion"]).starts_with("rbac.")) {
            self.await_authorizer();
        }
    }

    fn apply_object(&self, namespace: &str, object: &Value) {
        let version = text(&object["apiVersion"]);
        let group = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        let discovery = self.get(&group);
        let mut resources = discovery["resources"].as_array().into_iter().flatten();
        let resource = resources
            .find(|resource| {
                resource["kind"] == object["kind"] && !text(&resource["name"]).contains('/')
            })
            .unwrap_or_else(|| panic!("{group} has no kind {}", object["kind"]));
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or(namespace);
        let scope = if resource["namespaced"] == true {
            format!("/namespaces/{namespace}")
        } else {
            String::new()
        };
        let path = format!(
            "{group}{scope}/{}/{}",
            text(&resource["name"]),
            text(&object["metadata"]["name"])
        );
        let query = "fieldManager=perkey-testing&force=true&fieldValidation=Strict";
        let reply = self.send(
            "PATCH",
            &format!("{path}?{query}"),
            "application/apply-patch+yaml",
            &object.to_string(),
        );
        assert!(matches!(reply, Ok((200 | 201, _))), "apply {path}: {reply:?}");
    }

    /// The authorizer learns of each kind of RBAC object through an ordered watch. Once it honours a newer object
    /// of each kind, it has seen all older ones.
    fn await_authorizer(&self) {
        let group = "rbac.authorization.k8s.io";
        for kind in ["Role", "ClusterRole"] {
            let name = format!("marker-{}", self.names.fetch_add(1, Ordering::Relaxed));
            let object = |kind: &str| json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": name}});
            let (mut role, mut binding) = (object(kind), object(&format!("{kind}Binding")));
            role["rules"] =
                json!([{"apiGroups": [""], "resources": ["markers"], "verbs": ["get"]}]);
            binding["roleRef"] = json!({"apiGroup": group, "kind": kind, "name": name});
            binding["subjects"] = json!([{"apiGroup": group, "kind": "User", "name": name}]);
            self.apply_object("default", &role);
            self.apply_object("default", &binding);
            let access = json!({"namespace": "default", "verb": "get", "resource": "markers"});
            let review = json!({"spec": {"user": name, "resourceAttributes": access}});
            wait_until("roles to come into force", || {
                self.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)["status"]["allowed"]
                    == true
            });
        }
    }

    /// Sends a request as `admin`, and returns the reply's status and JSON. A PATCH is a JSON merge patch.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let (status, reply) = self
            .send(method, path, content_type, &body.map(Value::to_string).unwrap_or_default())
            .unwrap_or_else(|error| panic!("{method} {path}: {error}"));
        (status, serde_json::from_str(&reply).unwrap_or(Value::String(reply)))
    }

    /// A GET that must succeed.
    pub fn get(&self, path: &str) -> Value {
        self.succeed("GET", path, None)
    }

    /// A POST that must succeed.
    pub fn post(&self, path: &str, body: &Value) -> Value {
        self.succeed("POST", path, Some(body))
    }

    /// A JSON merge patch that must succeed.
    pub fn patch(&self, path: &str, body: &Value) -> Value {
        self.succeed("PATCH", path, Some(body))
    }

    /// A DELETE that must succeed.
    pub fn delete(&self, path: &str) -> Value {
        self.succeed("DELETE", path, None)
    }

    fn succeed(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (status, reply) = self.request(method, path, body);
        assert!((200..300).contains(&status), "{method} {path}: {status} {reply}");
        reply
    }

    fn send(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &str,
    ) -> Result<(u16, String), ureq::Error> {
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.address))
            .header("authorization", format!("Bearer {}", self.admin_token))
            .header("content-type", content_type);
        http::send(&self.agent, request, body)
    }

    /// Every request that clients have made so far, oldest first.
    pub fn requests(&self) -> Vec<AuditEvent> {
        let log = std::fs::read(self.folder.join("audit.log")).unwrap_or_default();
        let events = log
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<Value>(line).ok());
        let event = |event: Value| AuditEvent {
            user: text(&event["user"]["username"]).to_owned(),
            verb: text(&event["verb"]).to_owned(),
            resource: text(&event["objectRef"]["resource"]).to_owned(),
            subresource: text(&event["objectRef"]["subresource"]).to_owned(),
            namespace: text(&event["objectRef"]["namespace"]).to_owned(),
            name: text(&event["objectRef"]["name"]).to_owned(),
            uri: text(&event["requestURI"]).to_owned(),
        };
        events.map(event).collect()
    }

    /// How many of the [`requests`](Self::requests) pass `filter`.
    pub fn count_requests(&self, filter: impl FnMut(&&AuditEvent) -> bool) -> usize {
        self.requests().iter().filter(filter).count()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// One request in the audit log. A field that does not apply is empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuditEvent {
    /// `admin`, or `system:serviceaccount:NAMESPACE:NAME`.
    pub user: String,
    /// `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: String,
    /// The plural, such as `leases`.
    pub resource: String,
    /// Such as `status`.
    pub subresource: String,
    /// The object's namespace.
    pub namespace: String,
    /// The object's name, if the URI has it.
    pub name: String,
    /// The path and the query.
    pub uri: String,
}

/// A user of an [`ApiServer`], and the route by which it reaches the server.
#[derive(Debug, Clone)]
#[must_use]
pub struct Account<'a> {
    server: &'a ApiServer,
    address: SocketAddr,
    namespace: String,
    token: String,
}

impl Account<'_> {
    /// Reaches the server through `proxy`.
    pub fn through(mut self, proxy: &Proxy) -> Self {
        self.address = proxy.address();
        self
    }

    /// Sets the namespace of the kubeconfig's context.
    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.namespace = namespace.to_owned();
        self
    }

    /// The bearer token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Writes a kubeconfig file, which lasts as long as the server, and returns its path.
    pub fn kubeconfig(&self) -> PathBuf {
        let cluster = json!({"server": format!("https://{}", self.address), "certificate-authority": self.server.authority()});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": self.namespace}}],
        });
        let name = format!("kubeconfig-{}", self.server.names.fetch_add(1, Ordering::Relaxed));
        self.server.folder.write(name, config.to_string())
    }
}
