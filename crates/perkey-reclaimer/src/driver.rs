//! Carries out the requests of a [`Pass`].

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use crate::kubernetes::Api;
use crate::peer_list::{Entry, PeerList};
use crate::protocol::{DropReason, Names, Note, Obstacle, Pass, Plan, Reply, Request, Verdict};
use crate::router::Router;

const AFTER_CONFLICT: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_secs(2))
    .with_max_times(30)
    .with_jitter();

pub(crate) struct Driver {
    pub(crate) me: Entry,
    pub(crate) api: Api,
    pub(crate) router: Router,
}

pub(crate) struct Outcome {
    /// What is left undone.
    pub(crate) plan: Plan,
    /// The list as the pass last read it.
    pub(crate) entries: Vec<Entry>,
}

impl Driver {
    /// Makes one pass. A Node for which `is_assumed_to_exist` holds is taken to exist; the API server is
    /// asked about the rest.
    pub(crate) async fn pass(
        &self,
        may_register: bool,
        is_assumed_to_exist: impl Fn(&str) -> bool,
    ) -> Result<Outcome> {
        let mut pass = Pass::new(self.me.clone(), may_register);
        let mut pauses = AFTER_CONFLICT.build();
        let mut config_map = None;
        let mut read_at = Instant::now();
        let mut entries = Vec::new();
        let mut failure = None;
        loop {
            let reply = match pass.request() {
                Request::Read => {
                    read_at = Instant::now();
                    let list = config_map.insert(self.api.read_or_create().await?).list()?;
                    entries.clone_from(&list.entries);
                    Reply::PeerList(list)
                }
                Request::Write(list) => {
                    if self
                        .api
                        .write(config_map.take().expect("a read precedes each write"), list)
                        .await?
                    {
                        Reply::Written
                    } else {
                        debug!("somebody else has changed the ConfigMap; reading it again");
                        sleep(
                            pauses
                                .next()
                                .context("the ConfigMap keeps changing between read and write")?,
                        )
                        .await;
                        Reply::Conflict
                    }
                }
                Request::FindMissing(list) => {
                    Reply::Missing(self.missing_nodes(list, &is_assumed_to_exist).await?)
                }
                Request::AskRouter => Reply::Router(self.router.view().await?),
                Request::TakeOver(peer) => {
                    self.take_over(peer, read_at).await.unwrap_or_else(|error| {
                        failure.get_or_insert(error);
                        Reply::Failed
                    })
                }
                Request::Stop(plan) => {
                    if let Some(peer) =
                        plan.peers(&Verdict::TakeOver).next().filter(|_| plan.obstacle.is_none())
                    {
                        let cause = failure.unwrap_or_else(|| {
                            anyhow!("the router's ring does not show the takeover")
                        });
                        return Err(cause.context(format!(
                            "{peer} stays claimed until this peer can finish with it"
                        )));
                    }
                    log_remaining(plan);
                    return Ok(Outcome { plan: plan.clone(), entries });
                }
            };
            for note in pass.advance(reply) {
                self.log(note);
            }
        }
    }

    pub(crate) async fn missing_nodes(
        &self,
        list: &PeerList,
        is_assumed_to_exist: impl Fn(&str) -> bool,
    ) -> Result<Names> {
        let nodes = list.entries.iter().map(|entry| &entry.node);
        self.api
            .missing_nodes(
                nodes.filter(|node| !is_assumed_to_exist(node)).cloned().collect(),
                list.entries.len(),
            )
            .await
    }

    async fn take_over(&self, peer: &str, read_at: Instant) -> Result<Reply> {
        let addresses = self.router.take_over(peer, read_at).await?;
        info!("took over {addresses} addresses from {peer}");
        Ok(Reply::Taken { addresses })
    }

    fn log(&self, note: Note) {
        let joined = |peers: Names| Vec::from_iter(peers).join(", ");
        match note {
            Note::Registered => info!("registered {} on the Node {}", self.me.peer, self.me.node),
            Note::Claimed(peers) => info!("claimed {}", joined(peers)),
            Note::Freed(peers) => info!("freed the stale claims on {}", joined(peers)),
            Note::Finished(peers) => info!("unlisted {}", joined(peers)),
            Note::Dropped(peer, reason) => {
                let reason = match reason {
                    DropReason::Unlisted => "it is no longer listed".to_owned(),
                    DropReason::ClaimLost => "the claim is no longer mine".to_owned(),
                    DropReason::Alive => "it is no longer dead".to_owned(),
                    DropReason::Reached => "the router reaches it".to_owned(),
                    DropReason::NotTaken => {
                        "the router's ring does not show the takeover".to_owned()
                    }
                    DropReason::Blocked(obstacle) => obstacle.to_string(),
                };
                warn!("not going on with {peer} after checking again: {reason}");
            }
        }
    }
}

fn log_remaining(plan: &Plan) {
    match &plan.obstacle {
        Some(obstacle @ Obstacle::NoRing) => info!("claiming nothing: {obstacle}"),
        Some(obstacle) => warn!("claiming nothing: {obstacle}"),
        None if plan.dead.is_empty() => debug!("no dead peer is listed"),
        None => {
            for (peer, verdict) in &plan.dead {
                match verdict {
                    Verdict::BadName => warn!("{peer:?}: {verdict}"),
                    _ => info!("{peer}: {verdict}"),
                }
            }
        }
    }
}
