//! Finds balancers with our cluster's tag that no Service owns or names.

use k8s_openapi::api::core::v1::Namespace;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::cloud::{Balancer, Reads, Target};
use crate::context::{Key, Term};
use crate::error::Error;
use crate::events::Events;

/// Sweeps whenever `due` changes. Its value says how old a shared list may be.
pub(crate) async fn run(term: &Term, mut due: watch::Receiver<Instant>) {
    let mut namespace = Namespace::default();
    namespace.metadata.name = Some("kube-system".into());
    let mut events = Events::about(&namespace);
    while due.changed().await.is_ok() && !term.work.is_closed() {
        let since = *due.borrow_and_update();
        let result = sweep(term, &mut events, Reads::Since(since)).await;
        term.metrics.count_sweep(if result.is_ok() { "done" } else { "failed" });
        if let Err(error) = result {
            tracing::warn!("the sweep for orphans failed: {error}");
        }
    }
}

async fn sweep(term: &Term, events: &mut Events, reads: Reads) -> Result<(), Error> {
    let suspects = term.context.orphans(&term.context.cloud.balancers(reads).await?, reads).await?;
    let (mut left, mut result) = (0, Ok(()));
    for suspect in &suspects {
        let examined = examine(term, events, suspect).await;
        left += i64::from(!matches!(examined, Ok(false)));
        result = result.and(examined.map(drop));
    }
    term.metrics.orphans.set(left);
    result
}

/// Decides from fresh reads, and says whether an orphan is left.
async fn examine(term: &Term, events: &mut Events, suspect: &Balancer) -> Result<bool, Error> {
    let (context, uuid) = (&term.context, suspect.uuid);
    // Held from the reads to the DELETE. Otherwise a restored Service could take the balancer over in between.
    let _service =
        term.locks.lock(&Key::Service(suspect.service_uid().unwrap_or_default().to_owned())).await;
    let _balancer = term.locks.lock(&Key::Balancer(uuid)).await;
    let now = context.cloud.balancer(uuid).await?.filter(|_| !context.cloud.is_deleting(uuid));
    let Some(orphan) = context.orphans(now.as_slice(), Reads::Fresh).await?.pop() else {
        return Ok(false);
    };
    let what = format!("balancer {uuid} ({:?}), which no Service owns or names", orphan.name);
    if !term.options.delete_orphans || orphan.is_changing() {
        let message =
            format!("found {what}. Delete it, name it in a Service, or run with --delete-orphans");
        events.warn(&context.cluster, "OrphanedLoadBalancer", message).await;
        return Ok(true);
    }
    context
        .cloud
        .delete(Target::Balancer(uuid))
        .await
        .map_err(Error::writing(format!("delete {what}")))?;
    events.note(&context.cluster, "DeletedOrphanedLoadBalancer", format!("deleted {what}")).await;
    Ok(false)
}
