//! The loop that makes passes when the [`Schedule`](super::schedule::Schedule) says so.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::{Backoff, Daemon};
use crate::driver::Outcome;
use crate::orphans;
use crate::peer_list::Entry;
use crate::protocol::{Names, Plan, Verdict};

/// A claim that stands for this long, or for one interval if that is shorter, is reported.
const REPORT_AFTER: Duration = Duration::from_secs(30);
/// How long the router's list of reachable peers is reused when ranking daemons.
const ROUTER_VIEW_TTL: Duration = Duration::from_secs(1);
/// This many daemons ask the API server about every Node in their timed passes, in case their
/// watches are stuck. They also look for unlisted owners of addresses then.
const VERIFYING_DAEMONS: usize = 3;

/// The state that is kept between passes.
struct PassHistory {
    /// Whether a pass has run to its end, and so has registered this peer.
    registered: bool,
    /// The entries before mine. Peers register at the end, so this holds however old it is.
    ahead: Vec<Entry>,
    /// Those of them that the router did not reach when it was last asked, at `asked`.
    unreached: Names,
    asked: Option<Instant>,
    /// The work that the last pass could not finish.
    remaining: Plan,
    /// When each claim of a live holder was first seen, by peer and holder.
    held_since: BTreeMap<(String, String), Instant>,
    after_error: Backoff,
}

impl Daemon {
    pub(super) async fn make_passes(&self) -> Infallible {
        let mut history = PassHistory {
            registered: false,
            ahead: Vec::new(),
            unreached: Names::new(),
            asked: None,
            remaining: Plan::default(),
            held_since: BTreeMap::new(),
            after_error: Backoff::new(),
        };
        self.listed.notified().await;
        loop {
            self.pass(&mut history).await;
            self.wait(&mut history).await;
        }
    }

    async fn pass(&self, history: &mut PassHistory) {
        let start = Instant::now();
        // A peer that was reclaimed while it ran must stay unlisted, so that its next start
        // discards its database.
        let may_register =
            self.cluster.borrow().my_node_was_never_deleted().unwrap_or(!history.registered);
        let trusts_watch = {
            let schedule = self.schedule.borrow();
            !history.registered || schedule.has_deletions() || schedule.rank >= VERIFYING_DAEMONS
        };
        let is_assumed_to_exist = |node: &str| {
            (trusts_watch && self.cluster.borrow().has(node))
                || self.schedule.borrow().leaves_to_others(node, start)
        };
        let outcome = self.driver.pass(may_register, is_assumed_to_exist).await;

        let (now, jitter) = (Instant::now(), fastrand::f64());
        match outcome {
            Ok(Outcome { plan, mut entries }) => {
                if !trusts_watch {
                    orphans::report(&self.driver, &entries).await;
                }
                let listed: BTreeSet<_> = entries.iter().map(|entry| entry.node.clone()).collect();
                entries.truncate(
                    entries.iter().take_while(|entry| entry.peer != self.driver.me.peer).count(),
                );
                history.ahead = entries;
                // `record_pass` needs the rank that this pass ran with, so `wait` updates it later.
                self.schedule.borrow_mut().record_pass(
                    start,
                    now,
                    |node| listed.contains(node),
                    jitter,
                );
                history.registered = true;
                history.after_error = Backoff::new();
                history.remaining = plan;
                self.report_unfinished(history, now);
            }
            Err(error) => {
                warn!("cannot reclaim, and will try again: {error:#}");
                history.remaining = Plan::default();
                let mut schedule = self.schedule.borrow_mut();
                schedule.record_pass(start, now, |_| true, jitter);
                schedule.retry_after(now + history.after_error.next());
            }
        }
    }

    fn report_unfinished(&self, history: &mut PassHistory, now: Instant) {
        let before = std::mem::take(&mut history.held_since);
        for (peer, verdict) in &history.remaining.dead {
            let (Verdict::Held(holder) | Verdict::HolderReached(holder)) = verdict else {
                continue;
            };
            let claim = (peer.clone(), holder.clone());
            let since = before.get(&claim).copied().unwrap_or(now);
            if now - since >= REPORT_AFTER.min(self.interval) {
                let age = (now - since).as_secs();
                warn!(
                    "{holder} has left its claim on the dead peer {peer} unfinished for \
                     {age} s; restart its pod"
                );
            }
            history.held_since.insert(claim, since);
        }
    }

    /// Returns when the next pass is due. Meanwhile it polls the router, if that is what holds up
    /// some work.
    async fn wait(&self, history: &mut PassHistory) {
        let mut polls = Backoff::new();
        let mut poll = history.remaining.waits_for_router().then(|| Instant::now() + polls.next());
        loop {
            self.update_rank(history).await;
            let due = self.schedule.borrow().due();
            tokio::select! {
                biased;
                () = self.pass_wanted.notified() => {}
                () = sleep_until(due) => return,
                () = sleep_until(poll.unwrap_or(due)), if poll.is_some() => {
                    let router = self.driver.router.view().await;
                    let router = router.inspect_err(|error| debug!("{error:#}"));
                    if router.is_ok_and(|router| history.remaining.is_unblocked_by(&router)) {
                        self.schedule.borrow_mut().retry_after(Instant::now());
                        poll = None;
                    } else {
                        poll = Some(Instant::now() + polls.next());
                    }
                }
            }
        }
    }

    async fn update_rank(&self, history: &mut PassHistory) {
        let has_work = self.schedule.borrow().has_deletions() || !history.remaining.dead.is_empty();
        if has_work
            && !history.ahead.is_empty()
            && history.asked.is_none_or(|asked| asked.elapsed() > ROUTER_VIEW_TTL)
        {
            // There is no point in waiting for a Node that is down but has not been deleted.
            if let Ok(router) = self.driver.router.view().await {
                let ahead = history.ahead.iter().map(|entry| &entry.peer);
                history.unreached =
                    ahead.filter(|peer| !router.reached.contains(*peer)).cloned().collect();
            }
            history.asked = Some(Instant::now());
        }
        let cluster = self.cluster.borrow();
        let works =
            |entry: &&Entry| cluster.has(&entry.node) && !history.unreached.contains(&entry.peer);
        self.schedule.borrow_mut().rank = history.ahead.iter().filter(works).count();
    }
}
