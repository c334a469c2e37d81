//! `plan`, usage errors and the manifests.

use std::process::Command;

use cloudscale_sim::{Config, Fault, READ_ONLY_TOKEN, Rule, Simulator};
use perkey_testing::wait_until;
use serde_json::json;

use crate::bed::{Bed, LEASES, text};
use crate::replica::{self, Replica};

/// The exit code, and all that was printed.
fn finish(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
#[ignore = "needs kube-apiserver"]
fn plan_prints_what_run_then_does_and_writes_nothing() {
    let bed = Bed::new();
    let port = |number| json!({ "ports": [{ "port": 80, "nodePort": number }] });
    bed.serve_as_upstream(
        &bed.create_with("behind", &[("timeout-client-data-ms", "9")], port(30001)),
        1,
    );
    let leaving = bed.serve_as_upstream(&bed.create("leaving", &[("name", "old")]), 2);
    bed.api.delete(&bed.path("leaving"));
    bed.cloud.add_floating_ip("192.0.2.1/32", None);
    bed.create_with(
        "new",
        &[("name", "new"), ("floating-ips", r#"["192.0.2.1/32"]"#)],
        port(30002),
    );
    bed.serve_as_upstream(&bed.create("same", &[]), 2);
    let orphan = bed.plant_tagged(&bed.cluster_id(), "gone");
    let plan = || finish(bed.command().env("CLOUDSCALE_ACCESS_TOKEN", READ_ONLY_TOKEN).arg("plan"));
    let writes = || {
        bed.api.count_requests(|call| {
            call.user.ends_with(":perkey-lb") && !["get", "list"].contains(&&*call.verb)
        })
    };

    let (namespace, before) = (&bed.namespace, writes());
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
    assert_eq!((writes(), bed.writes().len()), (before, 0));

    let mut leader = bed.run(&[]);
    wait_until("the work", || !bed.exists("leaving"));
    let _ = ["behind", "new"].map(|name| bed.correct(name));
    leader.process.terminate();
    assert_eq!(bed.writes().len(), 10);
    bed.annotate("same", &[("health-monitor-delay-s", "soon")]);
    let (code, output) = plan();
    assert!(code == Some(1) && output.contains("changes in the cloud: 0, errors: 1"), "{output}");
    bed.cloud.inject(Rule::always(Fault::Status(500)));
    let (code, output) = plan();
    assert!(
        code == Some(1) && output.starts_with("perkey-lb: cannot read from the cloud"),
        "{output}"
    );
}

#[test]
#[ignore = "needs kube-apiserver"]
fn deployment_is_valid_and_its_account_cannot_touch_other_leases() {
    let bed = Bed::new();
    bed.api.apply(include_str!("../../../../deploy/lb/deployment.yaml"));
    let leader = Replica::start(&mut bed.command(), &[]);
    wait_until("a leader", || leader.leads());
    let leases = bed.api.get(&format!("{LEASES}?labelSelector=!apiserver.kubernetes.io/identity"));
    let may_update = |name: &str| {
        let lease = json!({ "group": "coordination.k8s.io", "resource": "leases", "namespace": "kube-system", "name": name, "verb": "update" });
        let spec = json!({ "user": "system:serviceaccount:kube-system:perkey-lb", "resourceAttributes": lease });
        bed.api.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &json!({ "spec": spec }))
            ["status"]["allowed"]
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
    ] {
        assert_eq!(finish(replica::command(cloud.url()).args(["run", flag])).0, Some(2), "{flag}");
    }
    assert_eq!(cloud.requests().len(), 0);
}
