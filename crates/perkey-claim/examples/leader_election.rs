//! Leader election for a kube-rs controller, with a drain before the claim ends.
//!
//! The controller stamps each ConfigMap that has the label `example=leader` with its leader's token. Run several
//! copies, and end the leader with Ctrl-C or `perkey revoke --store k8s:// example-leader`:
//!
//! ```sh
//! cargo run -p perkey-claim --features kubernetes --example leader_election
//! ```

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::controller::{Action, Controller};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use perkey_claim::{Claim, Error, Store, Token};
use tokio::signal::unix::{SignalKind, signal};

/// The longest that a reconcile needs. The TTL becomes three times this.
const DRAIN: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = Store::open("k8s://").await?;
    let maps = Api::default_namespaced(kube::Client::try_default().await?);
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
    };
    Ok(campaign(store, maps, shutdown).await?)
}

/// Stands for election again after each term, until `shutdown`.
pub(crate) async fn campaign(
    store: Store,
    maps: Api<ConfigMap>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<(), Error> {
    let shutdown = shutdown.boxed().shared();
    loop {
        let elected = tokio::select! {
            biased;
            () = shutdown.clone() => break,
            elected = store.claim("example-leader").grace(DRAIN).acquire() => elected,
        };
        match elected {
            Ok(claim) => lead(claim, maps.clone(), shutdown.clone()).await,
            Err(error @ Error::Unavailable { .. }) => eprintln!("{error}; trying again"),
            Err(error) => return Err(error),
        }
    }
    store.flush().await;
    Ok(())
}

async fn lead(
    claim: Claim,
    maps: Api<ConfigMap>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) {
    eprintln!("leading with token {}", claim.token());
    let stopping = claim.stopping();
    let step_down = async move {
        tokio::select! {
            reason = stopping => eprintln!("stepping down: {reason}"),
            () = shutdown => {}
        }
    };
    let step_down = step_down.boxed().shared();

    // From "stop now" on no reconcile starts. The claim is still renewed while those under way finish.
    let drained =
        Controller::new(maps.clone(), watcher::Config::default().labels("example=leader"))
            .graceful_shutdown_on(step_down.clone())
            .run(reconcile, retry, Arc::new(Context { maps, token: claim.token() }))
            .for_each(async |_| {});
    // Dropping the controller aborts the reconciles that are left.
    tokio::select! {
        () = drained => {}
        () = step_down.then(|()| tokio::time::sleep(DRAIN)) => eprintln!("the drain took too long"),
        () = claim.lost() => eprintln!("the claim ended before the drain did"),
    }
    // This lets a successor start now, and not after the TTL.
    if let Err(error) = claim.release().await {
        eprintln!("{error}");
    }
}

struct Context {
    maps: Api<ConfigMap>,
    token: Token,
}

/// The token fences a leader that was frozen: it leaves alone what a later one has stamped, and `replace` fails if
/// its copy is too old to show that.
async fn reconcile(map: Arc<ConfigMap>, context: Arc<Context>) -> Result<Action, kube::Error> {
    let stamp = map.annotations().get("example/token").and_then(|token| token.parse().ok());
    if stamp < Some(context.token) {
        let mut map = Arc::unwrap_or_clone(map);
        map.annotations_mut().insert("example/token".into(), context.token.to_string());
        context.maps.replace(&map.name_any(), &Default::default(), &map).await?;
    }
    Ok(Action::await_change())
}

fn retry(map: Arc<ConfigMap>, error: &kube::Error, _: Arc<Context>) -> Action {
    eprintln!("{}: {error}", map.name_any());
    Action::requeue(Duration::from_secs(1))
}
