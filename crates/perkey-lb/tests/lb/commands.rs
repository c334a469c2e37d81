//! `plan`, usage errors and the manifests.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use cloudscale_sim::{Config, Fault, READ_ONLY_TOKEN, Rule, Simulator};
use perkey_testing::{Scratch, wait_until};
use serde_json::json;

use crate::fixture::{Fixture, LEASES, text};
use crate::replica::{self, Replica};

/// The exit code, and all that was printed.
fn finish(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
#[ignore = "needs kube-apiserver"]
fn plan_prints_what_run_then_does_and_writes_nothing() {
    let fixture = Fixture::new();
    let port = |number| json!({ "ports": [{ "port": 80, "nodePort": number }] });
    fixture.serve_as_upstream(
        &fixture.create_with("behind", &[("timeout-client-data-ms", "9")], port(30001)),
        1,
    );
    let leaving = fixture.serve_as_upstream(&fixture.create("leaving", &[("name", "old")]), 2);
    fixture.api.delete(&fixture.path("leaving"));
    fixture.cloud.add_floating_ip("192.0.2.1/32", None);
    fixture.create_with(
        "new",
        &[("name", "new"), ("floating-ips", r#"["192.0.2.1/32"]"#)],
        port(30002),
    );
    fixture.serve_as_upstream(&fixture.create("same", &[]), 2);
    let orphan = fixture.plant_tagged(&fixture.cluster_id(), "gone");
    let plan =
        || finish(fixture.command().env("CLOUDSCALE_ACCESS_TOKEN", READ_ONLY_TOKEN).arg("plan"));
    let writes = || {
        fixture.api.count_requests(|call| {
            call.user.ends_with(":perkey-lb") && !["get", "list"].contains(&&*call.verb)
        })
    };

    let (namespace, before) = (&fixture.namespace, writes());
    let expected = format!(
        r#"{namespace}/behind:
  change listener tcp/80 to {{"timeout_client_data_ms":9}}
  create member 10.0.0.2:30001 of tcp
{namespace}/leaving:
  delete balancer {leaving} ("old")
  on the Service: remove the finalizer
{namespace}/new:
  create balancer "new" (lb-standard) in lpg1
  create pool tcp (tcp, round_robin)
  create member 10.0.0.1:30002 of tcp
  create member 10.0.0.2:30002 of tcp
  create tcp monitor of tcp
  create listener tcp/80 for tcp
  assign floating IP 192.0.2.1/32
{namespace}/same: no change in the cloud
orphan: balancer {orphan} ("k8s-service-gone")
Services: 4, changes in the cloud: 10, errors: 0, orphans: 1
"#
    );
    assert_eq!(plan(), (Some(0), expected));
    assert_eq!((writes(), fixture.writes().len()), (before, 0));

    let mut leader = fixture.run(&[]);
    wait_until("the work", || !fixture.exists("leaving"));
    let _ = ["behind", "new"].map(|name| fixture.correct(name));
    leader.process.terminate();
    assert_eq!(fixture.writes().len(), 10);
    fixture.annotate("same", &[("health-monitor-delay-s", "soon")]);
    let (code, output) = plan();
    assert!(code == Some(1) && output.contains("changes in the cloud: 0, errors: 1"), "{output}");
    fixture.cloud.inject(Rule::always(Fault::Status(500)));
    let (code, output) = plan();
    assert!(
        code == Some(1) && output.starts_with("perkey-lb: cannot read from the cloud"),
        "{output}"
    );
}

#[test]
#[ignore = "needs kube-apiserver"]
fn deployment_is_valid_and_its_account_cannot_touch_other_leases() {
    let fixture = Fixture::new();
    fixture.api.apply(include_str!("../../../../deploy/lb/deployment.yaml"));
    let leader = Replica::start(&mut fixture.command(), &[]);
    wait_until("a leader", || leader.leads());
    let leases =
        fixture.api.get(&format!("{LEASES}?labelSelector=!apiserver.kubernetes.io/identity"));
    let may_update = |name: &str| {
        let lease = json!({ "group": "coordination.k8s.io", "resource": "leases", "namespace": "kube-system", "name": name, "verb": "update" });
        let spec = json!({ "user": "system:serviceaccount:kube-system:perkey-lb", "resourceAttributes": lease });
        fixture
            .api
            .post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &json!({ "spec": spec }))["status"]
            ["allowed"]
            == true
    };
    assert!(may_update(text(&leases["items"][0]["metadata"]["name"])));
    assert!(!may_update("kube-controller-manager"));
}

#[test]
fn bad_configuration_is_named_before_any_request() {
    let cloud = Simulator::start(Config::default()).unwrap();
    let with_password = cloud.url().replace("//", "//user:hunter2@");
    for (variable, value, complaint) in [
        ("CLOUDSCALE_ACCESS_TOKEN", "", "set CLOUDSCALE_ACCESS_TOKEN"),
        ("CLOUDSCALE_ACCESS_TOKEN", "hunter2\nmore", "CLOUDSCALE_ACCESS_TOKEN holds"),
        ("CLOUDSCALE_API_URL", &format!("{}v1/", cloud.url()), "without /v1"),
        ("CLOUDSCALE_API_URL", &with_password, "no user or password"),
        ("CLOUDSCALE_API_URL", &cloud.url().replace("http", "ftp"), "https://"),
        ("CLOUDSCALE_API_TIMEOUT", "20", "KUBECONFIG"),
    ] {
        for subcommand in ["run", "plan"] {
            let (code, output) =
                finish(replica::command(cloud.url()).env(variable, value).arg(subcommand));
            assert!(
                code == Some(1) && output.contains(complaint) && !output.contains("hunter2"),
                "{output}"
            );
        }
    }
    for flag in [
        "--create-timeout=0s",
        "--drift-interval=soon",
        "--cluster-id=",
        "--concurrency=0",
        "--listen=80",
        "--controllers=nodes",
        "--controllers=-service",
    ] {
        assert_eq!(finish(replica::command(cloud.url()).args(["run", flag])).0, Some(2), "{flag}");
    }
    assert_eq!(cloud.requests().len(), 0);
}

#[test]
fn file_over_the_limit_is_refused_unread() {
    let (cloud, folder) = (Simulator::start(Config::default()).unwrap(), Scratch::new());
    let [huge, naming] = ["huge", "kubeconfig"].map(|name| folder.join(name));
    File::create(&huge).unwrap().set_len((16 << 20) + 1).unwrap();
    let refuses = |command: &mut Command, complaint| {
        let (code, output) = finish(command.arg("plan"));
        assert!(code == Some(1) && output.contains(complaint), "{output}");
    };
    let command = || replica::command(cloud.url());
    refuses(command().env("KUBECONFIG", &huge), "huge is over 16 MiB");
    refuses(command().env("KUBECONFIG", "/dev/zero"), "over 16 MiB");
    refuses(command().env("SSL_CERT_FILE", &huge), "huge is over 16 MiB");
    refuses(command().env("SSL_CERT_FILE", "/dev/zero"), "not a regular file");
    refuses(command().env("SSL_CERT_DIR", huge.parent().unwrap()), "16 MiB");
    for (entry, field) in [
        ("cluster", "certificate-authority"),
        ("user", "client-certificate"),
        ("user", "client-key"),
        ("user", "tokenFile"),
    ] {
        let mut named = json!({"name": "a", "context": {"cluster": "a", "user": "a"}, "cluster": {"server": "https://127.0.0.1:1"}});
        named[entry][field] = "huge".into();
        let config = json!({"current-context": "a", "contexts": [named], "clusters": [named], "users": [named]});
        fs::write(&naming, config.to_string()).unwrap();
        refuses(command().env("KUBECONFIG", &naming), "16 MiB");
    }

    let mut piped = command();
    piped.env("KUBECONFIG", "/dev/stdin").arg("plan").stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let mut endless = child.stdin.take().unwrap();
    while endless.write_all(&[b'#'; 1 << 16]).is_ok() {}
    assert!(String::from_utf8_lossy(&child.wait_with_output().unwrap().stderr).contains("16 MiB"));
}
