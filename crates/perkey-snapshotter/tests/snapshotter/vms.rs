//! A VM's entry, from its first call to its eviction.

use futures_util::future::{join_all, try_join_all};
use perkey_testing::eventually;
use tonic::Code;

use crate::lab::resolver::Answer;
use crate::lab::vm::{SNAPSHOTTER_PORT, Vm};
use crate::lab::{Lab, get, port_range, raise_file_limit};

const CHECK_OFTEN: &str = "cache.poll_connection_frequency = '20ms'";

#[tokio::test]
async fn simultaneous_first_calls_make_one_lookup_one_connection_and_one_port() {
    let lab = Lab::start(&[&port_range(4).0]).await;
    let vm = lab.vm("a");
    try_join_all((0..64).map(|_| lab.client.stat("a"))).await.unwrap();
    assert_eq!(
        (lab.resolver.lookups("a"), vm.accepted(), lab.metric("metrics_ports").await),
        (1, 1, 1)
    );
    assert_eq!(vm.calls("Stat").len(), 64);
}

#[tokio::test]
async fn dial_is_retried_until_the_guest_listens() {
    let lab = Lab::start(&["dialer.retry_interval = '10ms'"]).await;
    let vm = lab.vm("a");
    vm.script(SNAPSHOTTER_PORT, |_| async { Ok(()) });
    let call = lab.client.start("Stat", "a");
    eventually("it has tried three times", async || vm.accepted() >= 3).await;
    vm.unscript();
    call.await.unwrap().unwrap();
}

#[tokio::test]
async fn first_dial_does_not_wait_and_a_missing_socket_fails_at_once() {
    let lab = Lab::start(&["dialer.retry_interval = '1h'"]).await;
    drop(lab.vm("a"));
    let status = lab.client.stat("a").await.unwrap_err();
    assert!(
        status.code() == Code::Unavailable && status.message().contains("No such file"),
        "{status}"
    );
    lab.cached_vm("a").await;
}

#[tokio::test]
async fn broken_connection_is_replaced_once_even_while_the_resolver_is_down() {
    let lab = Lab::start(&[]).await;
    let vm = lab.cached_vm("a").await;
    lab.resolver.set("a", Answer::Http(500, String::new()));
    vm.cut();
    eventually("the connection is closed", async || vm.open() == 0).await;
    // Calls that were sent before the program saw the close may fail.
    eventually("calls work again", async || {
        join_all((0..16).map(|_| lab.client.stat("a"))).await.iter().all(Result::is_ok)
    })
    .await;
    assert_eq!((vm.accepted(), lab.resolver.lookups("a")), (2, 1));
}

#[tokio::test]
async fn replaced_vm_is_found_without_a_health_check() {
    let lab = Lab::start(&["cache.evict_on_connection_failure = false"]).await;
    drop(lab.cached_vm("a").await);
    let new = lab.vm("a");
    eventually("calls work again", async || lab.client.stat("a").await.is_ok()).await;
    assert_eq!((new.calls("Stat").len(), lab.metric("vm_evictions_total").await), (1, 1));
}

#[tokio::test]
async fn health_check_evicts_a_vm_that_is_gone_or_has_moved() {
    let lab = Lab::start(&[CHECK_OFTEN]).await;
    for fate in ["stopped", "unknown", "moved", "stopped while the resolver is down"] {
        let vm = lab.cached_vm("a").await;
        let port = lab.proxy_port().await;
        let elsewhere = Vm::start(lab.folder.path(), "elsewhere");
        match fate {
            "stopped" => {}
            "unknown" => lab.resolver.set("a", Answer::Http(404, String::new())),
            "moved" => lab.resolver.add("a", &elsewhere),
            _ => lab.resolver.set("a", Answer::Http(503, String::new())),
        }
        if fate.starts_with("stopped") {
            std::fs::remove_file(&vm.socket).unwrap();
        }
        eventually(fate, async || lab.metric("metrics_ports").await == 0 && vm.open() == 0).await;
        assert!(
            lab.discovery().await.is_empty()
                && get(port, "/metrics").await.unwrap_err().is_connect()
        );
    }
}

#[tokio::test]
async fn resolver_outage_evicts_nobody() {
    let lab = Lab::start(&[CHECK_OFTEN]).await;
    let _vm = lab.cached_vm("a").await;
    for outage in [Answer::Http(500, String::new()), Answer::Http(200, "{".into()), Answer::Raw("")]
    {
        lab.resolver.set("a", outage);
        let before = lab.resolver.lookups("a");
        eventually("several checks have run", async || lab.resolver.lookups("a") > before + 4)
            .await;
        lab.client.stat("a").await.unwrap();
    }
    assert_eq!((lab.metric("vms").await, lab.metric("vm_evictions_total").await), (1, 0));
}

#[tokio::test]
async fn thousand_vms_leave_no_descriptor_port_or_task() {
    raise_file_limit();
    let lab = Lab::start(&["cache.poll_connection_frequency = '200ms'", &port_range(4).0]).await;
    let counts = async || {
        let descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", lab.process.id())).unwrap().count();
        [
            descriptors,
            lab.metric("tasks").await,
            lab.metric("metrics_ports").await,
            lab.metric("vms").await,
        ]
    };
    // The connections of the client and to the resolver belong to the starting counts.
    lab.client.stat("nobody").await.unwrap_err();
    let start = counts().await;

    for wave in 0..20 {
        let names = Vec::from_iter((0..50).map(|n| format!("vm-{wave}-{n}")));
        let vms = join_all(names.iter().map(|name| lab.cached_vm(name))).await;
        assert_eq!(lab.discovery().await.len(), 4);
        drop(vms);
        eventually("the wave is closed", async || counts().await[2..] == [0, 0]).await;
    }
    assert_eq!(lab.metric("vm_evictions_total").await, 1000);
    eventually(&format!("the counts are back at {start:?}"), async || {
        counts().await.iter().zip(start).all(|(&now, then)| now <= then)
    })
    .await;
}
