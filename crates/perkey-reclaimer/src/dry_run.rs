//! `-reclaim -dry-run`: the plan of a pass, as a table.

use anyhow::Result;
use perkey_program::text::printable;

use crate::driver::Driver;
use crate::orphans;
use crate::peer_list::{Annotations, PeerList};
use crate::protocol::Plan;

/// Only reads. It does not even create the ConfigMap.
pub(crate) async fn table(driver: &Driver) -> Result<String> {
    let me = &driver.me;
    let stored = match driver.api.read().await? {
        Some(config_map) => config_map.list()?,
        None => PeerList::decode(&Annotations::new())?,
    };
    let mut list = stored.clone();
    let registers = list.register(me);
    let missing = driver.missing_nodes(&list, |_| false).await?;
    let router = if Plan::needs_router(me, &list, &missing) {
        Some(driver.router.view().await?)
    } else {
        None
    };
    let plan = Plan::new(me, &list, &missing, router.as_ref());

    let action = |peer: &str| match (plan.dead.get(peer), &plan.obstacle) {
        _ if peer == me.peer && registers => "register".to_owned(),
        (Some(verdict), None) => verdict.to_string(),
        (None, None) if plan.stale_claims.contains(peer) => "drop the claim".to_owned(),
        (None, _) if peer == me.peer => "keep: this peer".to_owned(),
        (Some(_), Some(obstacle)) => format!("wait: {obstacle}"),
        (None, Some(obstacle)) if plan.stale_claims.contains(peer) => format!("wait: {obstacle}"),
        (None, _) => "keep: its Node exists".to_owned(),
    };
    let listed = list.entries.iter().map(|entry| (&*entry.peer, &*entry.node));
    let unlisted = list.claims.keys().filter(|peer| !list.lists(peer)).map(|peer| (&**peer, "-"));
    let mut rows = vec![["PEER", "NODE", "CLAIM", "ACTION"].map(str::to_owned)];
    for (peer, node) in listed.chain(unlisted) {
        rows.push([peer, node, stored.holder(peer).unwrap_or("-"), &action(peer)].map(printable));
    }
    match orphans::find(driver, &list.entries).await {
        Ok(orphans) => rows.extend(orphans.iter().map(|(peer, nickname)| {
            let node = if nickname.is_empty() { "-" } else { nickname };
            [peer, node, "-", &format!("leave: {}", orphans::remedy(peer))].map(printable)
        })),
        Err(error) => tracing::warn!("cannot look for unlisted owners of addresses: {error:#}"),
    }

    // The bound keeps one absurd name from widening every row.
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(64)
    };
    let (a, b, c) = (width(0), width(1), width(2));
    Ok(rows
        .iter()
        .map(|[peer, node, claim, action]| format!("{peer:a$}  {node:b$}  {claim:c$}  {action}\n"))
        .collect())
}
