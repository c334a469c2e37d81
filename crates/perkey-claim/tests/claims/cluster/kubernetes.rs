use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use perkey_claim::{Error, Once, StopReason, Store};
use perkey_testing::{Account, ApiServer, Proxy, Scratch};
use serde_json::{Value, json};

use super::{LONG_TTL, Pair, SHORT_TTL};
use crate::conformance::{list, queue, run_once};

const RBAC: &str = include_str!("../../../../../deploy/claims/rbac.yaml");

/// An account with the shipped role and no more, in a new namespace.
fn account(api: &ApiServer) -> Account<'_> {
    let namespace = api.namespace();
    api.apply_in(&namespace, RBAC);
    api.service_account(&namespace, "perkey")
}

async fn open_as(account: &Account<'_>) -> Store {
    Store::builder("k8s://").kubeconfig(account.kubeconfig()).open().await.unwrap()
}

async fn open() -> (Store, ()) {
    (open_as(&account(ApiServer::shared())).await, ())
}

async fn pair() -> Pair {
    pair_on(ApiServer::shared()).await
}

/// Behind a thousand requests, other tests' renewals would come too late.
async fn pair_on_own_server() -> Pair {
    static SERVER: LazyLock<ApiServer> = LazyLock::new(ApiServer::start);
    pair_on(&SERVER).await
}

async fn pair_on(api: &ApiServer) -> Pair {
    let (account, proxy) = (account(api), Proxy::start(api.address()));
    Pair { direct: open_as(&account).await, remote: open_as(&account.through(&proxy)).await, proxy }
}

conformance!(
    #[tokio::test]
    #[ignore = "needs kube-apiserver"]
    open
);
faults!(
    #[tokio::test]
    #[ignore = "needs kube-apiserver"]
    pair,
    pair_on_own_server
);

fn namespace(store: &Store) -> &str {
    store.address().strip_prefix("k8s://").unwrap()
}

fn leases_path(store: &Store) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", namespace(store))
}

/// The store's only Lease, and its path.
fn only_lease(store: &Store) -> (Value, String) {
    let mut list = ApiServer::shared().get(&leases_path(store));
    assert_eq!(list["items"].as_array().unwrap().len(), 1);
    let lease = list["items"][0].take();
    let path = format!("{}/{}", leases_path(store), lease["metadata"]["name"].as_str().unwrap());
    (lease, path)
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn lease_shows_the_key_and_the_holder_and_stays_only_for_a_record() {
    let (store, ()) = open().await;
    let holder = perkey_claim::Holder::this_process().named("migrate.sh");
    let claim = store.claim("DB/migrate").holder(holder.clone()).acquire().await.unwrap();
    let (lease, path) = only_lease(&store);
    assert!(path.contains("/perkey-db-migrate-"), "{path}");
    assert_eq!(lease["spec"]["holderIdentity"], holder.to_string());
    assert_eq!(lease["spec"]["leaseDurationSeconds"], 15);
    claim.release().await.unwrap();
    assert_eq!(ApiServer::shared().request("GET", &path, None).0, 404);

    assert!(run_once(&store, "DB/migrate", Once::ever()).await);
    assert_eq!(only_lease(&store).0["spec"], json!({}));
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn dead_holder_blocks_neither_no_wait_nor_other_slots_and_fails_check() {
    let Pair { direct, remote, proxy } = pair().await;
    let hold = async |key| remote.claim(key).ttl(SHORT_TTL).acquire().await.unwrap();
    let dead = [hold("a").await, hold("b").await, hold("c").await];
    proxy.refuse();
    let after_its_end =
        async |number: usize, step: std::pin::Pin<Box<dyn Future<Output = ()> + '_>>| {
            step.await;
            assert_eq!(dead[number].lost().now_or_never(), Some(()));
        };
    tokio::join!(
        after_its_end(
            0,
            Box::pin(async { drop(direct.claim("a").no_wait().acquire().await.unwrap()) })
        ),
        after_its_end(
            1,
            Box::pin(async { drop(direct.claim("b").slots(2).acquire().await.unwrap()) })
        ),
        after_its_end(
            2,
            Box::pin(async { assert!(!direct.check("c", dead[2].token()).await.unwrap()) })
        ),
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn live_holder_answers_long_before_its_next_renewal() {
    let (store, ()) = open().await;
    let claim = store.claim("k").ttl(Duration::from_secs(3 * 3600)).acquire().await.unwrap();
    let ask = async {
        assert!(store.check("k", claim.token()).await.unwrap());
        assert!(matches!(store.claim("k").no_wait().acquire().await, Err(Error::Busy { .. })));
    };
    tokio::time::timeout(crate::conformance::LONG, ask).await.unwrap();
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn holder_whose_lease_was_deleted_is_told_and_does_not_bring_it_back() {
    let (store, ()) = open().await;
    for waits_to_hear in [true, false] {
        let claim = store.claim("k").ttl(LONG_TTL).once(Once::ever()).acquire().await.unwrap();
        ApiServer::shared().delete(&only_lease(&store).1);
        if waits_to_hear {
            assert_eq!(claim.stopping().await, StopReason::Gone);
        }
        assert!(matches!(claim.succeed().await, Err(Error::Lost)));
        assert_eq!(list(&store, "").await, []);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn unreadable_record_is_named_and_can_be_forgotten() {
    let (store, ()) = open().await;
    for (value, cause) in [("{", "damaged"), (r#"{"format":2}"#, "upgrade")] {
        assert!(run_once(&store, "k", Once::ever()).await);
        let damage = json!({"metadata": {"annotations": {"perkey/success": value}}});
        ApiServer::shared().patch(&only_lease(&store).1, &damage);
        store.claim("k").acquire().await.unwrap().release().await.unwrap();
        let error = store.claim("k").once(Once::ever()).acquire().await.unwrap_err().to_string();
        assert!(error.contains("/perkey-k-") && error.contains(cause), "{error}");
        assert!(matches!(store.list("").await.unwrap()[..], [Err(_)]));
        assert!(store.forget("k").await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver"]
async fn holder_and_waiter_outlive_a_restart_of_the_server() {
    let mut api = ApiServer::start();
    let store = open_as(&account(&api)).await;
    let claim = store.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    let waiter = queue(store.claim("k")).await;
    api.restart();
    let token = claim.token();
    store.revoke("k", Duration::ZERO).await.unwrap_err();
    assert_eq!(claim.stopping().await, StopReason::Revoked);
    claim.release().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().token() > token);
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn list_pages_through_many_records() {
    // A page holds 500. Ten thousand take the server minutes to store.
    let count: u32 = perkey_testing::setting("RECORDS", 600);
    let (store, ()) = open().await;
    let record = async |number| {
        let request = store.claim(format!("{number:05}")).ttl(LONG_TTL).once(Once::ever());
        request.acquire().await.unwrap().succeed().await.unwrap();
    };
    futures_util::StreamExt::for_each_concurrent(futures_util::stream::iter(0..count), 16, record)
        .await;
    let keys =
        list(&store, "").await.into_iter().map(|status| status.key().parse::<u32>().unwrap());
    assert!(keys.eq(0..count));
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn each_fault_of_access_is_named() {
    let (api, folder) = (ApiServer::shared(), Scratch::new());
    let account = account(api);
    let good = std::fs::read_to_string(account.kubeconfig()).unwrap();
    let stranger = perkey_testing::Certificates::generate();
    let path = |path: &std::path::Path| path.to_str().unwrap().to_owned();
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", "echo hunter2; exit 1"]});
    let token_field = format!(r#""token":"{}""#, account.token());
    for (address, kubeconfig, cause) in [
        ("k8s://default", good.clone(), "permission denied"),
        (
            "k8s://missing",
            std::fs::read_to_string(api.admin().kubeconfig()).unwrap(),
            "\"missing\" not found",
        ),
        ("k8s://", good.replace(account.token(), "hunter2"), "does not accept the token"),
        (
            "k8s://",
            good.replace(&path(api.authority()), &path(&stranger.authority)),
            "certificate is not trusted",
        ),
        (
            "k8s://",
            good.replace(&token_field, r#""token": ["hunter2"]"#),
            "kubeconfig is not valid",
        ),
        ("k8s://", good.replace(&token_field, &format!(r#""exec":{plugin}"#)), "credential plugin"),
    ] {
        let builder = Store::builder(address).kubeconfig(folder.write("kubeconfig", kubeconfig));
        let error = async { builder.open().await?.claim("k").acquire().await }.await.unwrap_err();
        let text = error.to_string();
        assert!(matches!(error, Error::Unusable { .. }) && text.contains(cause), "{cause}: {text}");
        assert!(!text.contains("hunter2") && !text.contains(account.token()), "{text}");
    }
}

fn objects(store: &Store) -> usize {
    ApiServer::shared().get(&leases_path(store))["items"].as_array().unwrap().len()
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn finalizer_on_the_lease_does_not_keep_its_holder() {
    let (store, ()) = open().await;
    let claim = store.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    let finalizer = json!({"metadata": {"finalizers": ["example.com/keep"]}});
    ApiServer::shared().patch(&only_lease(&store).1, &finalizer);
    claim.release().await.unwrap();
    assert_eq!(list(&store, "").await, []);
    let next = tokio::time::timeout(crate::conformance::LONG, store.claim("k").no_wait().acquire());
    next.await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn role_that_is_limited_to_the_one_lease_waits_without_a_ticket() {
    let api = ApiServer::shared();
    let namespace = api.namespace();
    let verbs = "verbs: [get, list, watch, create, update, delete]";
    let limited = "resourceNames: [perkey-a-ca978112ca1bbdcafac2]\n    verbs: [get, list, watch, update, delete]\n  \
                   - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}";
    api.apply_in(&namespace, &RBAC.replace(verbs, limited));
    let store = open_as(&api.service_account(&namespace, "perkey")).await;
    let claim = store.claim("a").ttl(LONG_TTL).acquire().await.unwrap();
    let waiter = queue(store.claim("a")).await;
    assert_eq!(objects(&store), 1);
    claim.release().await.unwrap();
    waiter.await.unwrap().unwrap().release().await.unwrap();
    assert_eq!(objects(&store), 0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn waiter_that_is_cut_off_is_passed_over_and_nothing_is_left() {
    let Pair { direct, remote, proxy } = pair().await;
    let claim = direct.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    let (away, present) = (queue(remote.claim("k")).await, queue(direct.claim("k")).await);
    proxy.refuse();
    claim.release().await.unwrap();
    let claim = present.await.unwrap().unwrap();
    assert_eq!(list(&direct, "").await[0].waiters(), []);
    proxy.heal();
    claim.release().await.unwrap();
    away.await.unwrap().unwrap().release().await.unwrap();
    remote.flush().await;
    perkey_testing::eventually("every object to go", async || objects(&direct) == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver"]
async fn idle_holders_of_36_slots_on_a_slow_link_all_keep_their_claims() {
    let Pair { remote, proxy, .. } = pair().await;
    let mut claims = vec![];
    for _ in 0..36 {
        claims.push(remote.claim("k").slots(36).acquire().await.unwrap());
    }
    proxy.delay(Duration::from_millis(50));
    let outlive_a_ttl = async |claim: &perkey_claim::Claim| {
        for _ in 0..7 {
            tokio::select! {
                () = claim.renewed() => {}
                reason = claim.stopping() => panic!("{reason}: {:?}", claim.renewal_error()),
            }
        }
    };
    futures_util::future::join_all(claims.iter().map(outlive_a_ttl)).await;
    proxy.heal();
    for claim in claims {
        claim.release().await.unwrap();
    }
    assert_eq!(objects(&remote), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver"]
async fn sixteen_loops_of_checks_on_a_slow_link_do_not_stop_the_holder() {
    let Pair { direct, remote, proxy } = pair().await;
    proxy.delay(Duration::from_millis(75));
    // The first is too short for readers to ask it anything, and the second is asked all the time.
    for (seconds, renewals) in [(6, 7), (9, 20)] {
        let claim = remote.claim("k").ttl(Duration::from_secs(seconds)).acquire().await.unwrap();
        let check = async |_| {
            loop {
                assert!(direct.check("k", claim.token()).await.unwrap());
            }
        };
        let mut checks = futures_util::future::join_all((0..16).map(check));
        for _ in 0..renewals {
            tokio::select! {
                () = claim.renewed() => {}
                reason = claim.stopping() => panic!("{reason}: {:?}", claim.renewal_error()),
                _ = &mut checks => {}
            }
        }
        drop(checks);
        claim.release().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver"]
async fn short_revoke_clears_a_dead_holder() {
    let Pair { direct, remote, proxy } = pair().await;
    let dead = remote.claim("k").ttl(SHORT_TTL).acquire().await.unwrap();
    proxy.refuse();
    assert_eq!(direct.revoke("k", SHORT_TTL / 2).await.unwrap().len(), 1);
    assert!(dead.view().is_lost());
    assert_eq!(objects(&direct), 0);
}

#[tokio::test]
async fn retry_after_is_obeyed() {
    use std::io::{Read, Write};
    let (server, folder) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Scratch::new());
    let cluster = json!({"server": format!("http://{}", server.local_addr().unwrap())});
    let named = json!([{"name": "a", "cluster": cluster, "context": {"cluster": "a"}}]);
    let config = json!({"current-context": "a", "clusters": named, "contexts": named});
    let builder =
        Store::builder("k8s://").kubeconfig(folder.write("kubeconfig", config.to_string()));
    let store = builder.open().await.unwrap();
    let asking = tokio::spawn(async move { store.holders("k").await });
    let pause = tokio::task::spawn_blocking(move || {
        let mut first = server.accept().unwrap().0;
        assert!(first.read(&mut [0; 4096]).unwrap() > 0);
        let refused = std::time::Instant::now();
        first.write_all(b"HTTP/1.1 429 Busy\r\nretry-after: 2\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
        server.accept().unwrap();
        refused.elapsed()
    });
    assert!(pause.await.unwrap() >= Duration::from_secs(2));
    asking.abort();
}
