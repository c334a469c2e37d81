//! List, Remove and Cleanup without a namespace.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use perkey_testing::eventually;
use tokio::sync::Barrier;
use tonic::{Code, Status};

use crate::lab::Lab;
use crate::lab::grpc::{field, replies};
use crate::lab::vm::Vm;

fn listing(names: &[&str]) -> Vec<u8> {
    names.iter().flat_map(|name| field(1, field(1, name))).collect()
}

async fn vm_with(lab: &Lab, namespace: &str, names: &[&str]) -> Vm {
    let vm = lab.cached_vm(namespace).await;
    vm.answer("List", Ok(vec![listing(names)]));
    vm
}

#[derive(prost::Message)]
struct Infos {
    #[prost(message, repeated, tag = "1")]
    infos: Vec<Info>,
}

#[derive(prost::Message)]
struct Info {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    parent: String,
}

/// Each listed name followed by its parent, sorted.
async fn list(lab: &Lab) -> Vec<String> {
    let reply = lab.client.call("List", "", vec![]).await.unwrap().concat();
    let infos = <Infos as prost::Message>::decode(&reply[..]).unwrap().infos;
    let mut names = Vec::from_iter(infos.into_iter().map(|info| info.name + &info.parent));
    names.sort();
    names
}

async fn remove(lab: &Lab, name: &str) -> Result<(), Code> {
    lab.client.call("Remove", "", field(2, name)).await.map(drop).map_err(|status| status.code())
}

#[tokio::test]
async fn list_and_cleanup_ask_all_cached_vms_side_by_side() {
    let lab = Lab::start(&[]).await;
    assert!(list(&lab).await.is_empty());
    let (everyone_is_asked, uncached, mut vms) =
        (Arc::new(Barrier::new(3)), lab.vm("uncached"), Vec::new());
    for namespace in ["a", "b", "c"] {
        let (vm, barrier) = (lab.cached_vm(namespace).await, Arc::clone(&everyone_is_asked));
        vm.on("*", move |call| {
            let barrier = Arc::clone(&barrier);
            async move {
                barrier.wait().await;
                let batches = [1, 2].map(|n| listing(&[&format!("{namespace}/{n}/k")]));
                if call.method == "List" {
                    Ok(replies(batches.into()))
                } else {
                    Err(Status::unimplemented(""))
                }
            }
        });
        vms.push(vm);
    }
    assert_eq!(list(&lab).await, ["a/1/k", "a/2/k", "b/1/k", "b/2/k", "c/1/k", "c/2/k"]);
    assert_eq!(lab.client.call("Cleanup", "", vec![]).await.unwrap(), [b""]);
    assert!(vms.iter().all(|vm| vm.calls("Cleanup").len() == 1) && uncached.accepted() == 0);
}

#[tokio::test]
async fn list_leaves_out_the_whole_of_each_vm_that_fails() {
    let lab = Lab::start(&[]).await;
    let _good = vm_with(&lab, "good", &["good/1/k"]).await;
    let half_way = lab.cached_vm("half").await;
    half_way.on("List", |_| async {
        Ok(stream::iter([Ok(listing(&["half/1/k"])), Err(Status::internal(""))]).boxed())
    });
    let garbled = lab.cached_vm("garbled").await;
    garbled.answer("List", Ok(vec![listing(&["garbled/1/k"]), field(1, field(1, b"\xff"))]));
    let endless = lab.cached_vm("endless").await;
    endless
        .on("List", |_| async { Ok(stream::repeat(Ok(listing(&[&"x".repeat(500_000)]))).boxed()) });
    drop(vm_with(&lab, "gone", &["gone/1/k"]).await);

    assert_eq!(list(&lab).await, ["good/1/k"]);
    assert_eq!(lab.metric(r#"gc_failures_total{method="List"}"#).await, 4);
}

#[tokio::test]
async fn hung_vm_costs_a_collection_one_time_limit() {
    let lab = Lab::start(&["gc.timeout = '300ms'"]).await;
    let (_good, hung) =
        (vm_with(&lab, "good", &["good/1/k"]).await, vm_with(&lab, "hung", &[]).await);
    hung.hang("List");
    // On a busy machine, even the good VM may miss so short a limit.
    eventually("only the good VM is listed", async || list(&lab).await == ["good/1/k"]).await;

    hung.answer("List", Ok(vec![listing(&["hung/1/k", "hung/2/k"])]));
    hung.hang("Remove");
    eventually("both are listed", async || list(&lab).await.len() == 3).await;
    for name in ["hung/1/k", "hung/2/k"] {
        assert_eq!(remove(&lab, name).await, Err(Code::FailedPrecondition));
    }
    lab.client.call("Cleanup", "", vec![]).await.unwrap();
    lab.client.stat("hung").await.unwrap();
    assert!(hung.calls("Remove").len() <= 1 && hung.calls("Cleanup").is_empty());
}

#[tokio::test]
async fn slow_removals_cannot_hold_containerd_up_for_ever() {
    let lab = Lab::start(&["gc.timeout = '200ms'"]).await;
    let names = Vec::from_iter((0..100).map(|n| format!("a/{n}/k")));
    let vm = vm_with(&lab, "a", &Vec::from_iter(names.iter().map(String::as_str))).await;
    vm.on("Remove", |_| async {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        Ok(replies(vec![vec![]]))
    });
    eventually("all are listed", async || list(&lab).await.len() == 100).await;
    for name in &names {
        assert!(matches!(remove(&lab, name).await, Ok(()) | Err(Code::FailedPrecondition)));
    }
    assert!(vm.calls("Remove").len() <= 20);
}

#[tokio::test]
async fn removal_reaches_the_vms_that_listed_the_name() {
    let lab = Lab::start(&[]).await;
    let a = vm_with(&lab, "a", &["a/1/k", "sha256:both", "sha256:a"]).await;
    let b = vm_with(&lab, "b", &["b/1/k", "sha256:both"]).await;
    let c = vm_with(&lab, "c", &[]).await;
    let count = |method| [&a, &b, &c].map(|vm| vm.calls(method).len());
    assert_eq!(list(&lab).await, ["a/1/k", "b/1/k", "sha256:a", "sha256:both"]);

    lab.client.call("Usage", "", field(2, "sha256:a")).await.unwrap();
    let ambiguous = lab.client.call("Usage", "", field(2, "sha256:both")).await.unwrap_err();
    assert!(ambiguous.message().contains("listed by 2 VMs") && count("Usage") == [1, 0, 0]);

    for (name, expected) in [
        ("b/1/k", [0, 1, 0]),
        ("sha256:both", [1, 2, 0]),
        ("sha256:a", [2, 2, 0]),
        ("c/9/unlisted", [2, 2, 1]),
    ] {
        assert_eq!((remove(&lab, name).await, count("Remove")), (Ok(()), expected), "{name}");
    }
    assert_eq!(remove(&lab, "sha256:a").await, Err(Code::FailedPrecondition));
}

#[tokio::test]
async fn failed_removal_does_not_end_containerds_pass() {
    let lab = Lab::start(&[]).await;
    let vm = vm_with(&lab, "a", &["a/1/k"]).await;
    list(&lab).await;
    vm.answer("Remove", Err(Status::internal("disk")));
    assert_eq!(remove(&lab, "a/1/k").await, Err(Code::FailedPrecondition));
    vm.answer("Remove", Err(Status::not_found("")));
    assert_eq!(remove(&lab, "a/1/k").await, Ok(()));
    // It is no longer part of a collection, so the guest's own status comes back.
    assert_eq!(remove(&lab, "a/1/k").await, Err(Code::NotFound));
}

#[tokio::test]
async fn guest_cannot_speak_for_another_vms_snapshots() {
    let lab = Lab::start(&[]).await;
    let (owner, liar) = (vm_with(&lab, "a", &["a/1/k"]).await, lab.cached_vm("liar").await);
    let own_parent = |name| field(1, [field(1, name), field(2, name)].concat());
    liar.answer(
        "List",
        Ok(vec![own_parent("a/1/k"), listing(&["a/2/k", "cycle"]), own_parent("cycle")]),
    );
    assert_eq!(list(&lab).await, ["a/1/k", "a/2/k", "cycle"]);
    assert_eq!((remove(&lab, "a/2/k").await, owner.calls("Remove").len()), (Ok(()), 1));
}
