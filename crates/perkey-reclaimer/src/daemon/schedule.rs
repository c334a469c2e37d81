//! When a daemon makes its next pass. Nothing here reads a clock, and nothing here matters to
//! safety.
//!
//! Every daemon sees every deletion, and one is enough to deal with it. A daemon's rank is the
//! number of working peers that registered before it. The first acts at once. Each of the others
//! pretends that the Node still exists until its turn comes, and by then one read usually shows
//! that nothing is left to do. Turns come at the logarithm of the rank, so the number of daemons
//! that have tried doubles with each step for which the work stays undone.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

/// How long the second daemon waits. The first needs less, even if `SPACING` delays its pass.
const STEP: Duration = Duration::from_secs(2);
/// Deletions come in bursts, so a pass waits for this much quiet, but no longer than `MAX_SETTLE`.
pub(super) const SETTLE: Duration = Duration::from_millis(50);
const MAX_SETTLE: Duration = Duration::from_millis(500);
/// After `BURST` passes for deletions in quick succession, further ones come this far apart.
const SPACING: Duration = Duration::from_secs(1);
const BURST: u32 = 3;

#[derive(Debug)]
pub(super) struct Schedule {
    interval: Duration,
    pub(super) rank: usize,
    /// The deletions that no pass has dealt with, and when each was seen.
    deleted: BTreeMap<String, Instant>,
    /// When to make a pass if nothing is deleted.
    timer: Instant,
    /// The earliest time for a pass that a deletion prompts.
    not_before: Instant,
}

impl Schedule {
    pub(super) fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, rank: 0, deleted: BTreeMap::new(), timer: now, not_before: now }
    }

    fn steps(&self) -> f64 {
        (self.rank as f64 + 1.0).log2()
    }

    fn turn(&self) -> Duration {
        STEP.mul_f64(self.steps())
    }

    pub(super) fn node_deleted(&mut self, node: String, now: Instant) {
        self.deleted.insert(node, now);
    }

    pub(super) fn has_deletions(&self) -> bool {
        !self.deleted.is_empty()
    }

    pub(super) fn due(&self) -> Instant {
        let Some((&first, &last)) = self.deleted.values().min().zip(self.deleted.values().max())
        else {
            return self.timer;
        };
        let settled = (last + SETTLE).min(first + MAX_SETTLE);
        (settled + self.turn()).max(self.not_before).min(self.timer)
    }

    /// Whether a pass that started at `start` leaves the deletion of `node` to the daemons ahead.
    pub(super) fn leaves_to_others(&self, node: &str, start: Instant) -> bool {
        self.rank > 0 && self.deleted.get(node).is_some_and(|&seen| seen + self.turn() > start)
    }

    /// Records a pass that started at `start`. `is_listed` says whether it may have left a peer on
    /// some Node listed. `jitter`, from 0 to 1, keeps the timers of daemons apart.
    pub(super) fn record_pass(
        &mut self,
        start: Instant,
        now: Instant,
        is_listed: impl Fn(&str) -> bool,
        jitter: f64,
    ) {
        let turn = self.turn();
        let before = self.deleted.len();
        self.deleted
            .retain(|node, &mut seen| seen > start || (seen + turn > start && is_listed(node)));
        if self.deleted.len() < before {
            // A rate limit of one pass per `SPACING`, with up to `BURST` saved while idle.
            let burst_start = start.checked_sub(SPACING * (BURST - 1)).unwrap_or(start);
            self.not_before = self.not_before.max(burst_start) + SPACING;
            self.not_before = self.not_before.min(start + SPACING);
        }
        self.timer = now + self.interval.mul_f64((1.0 + self.steps()) * (1.0 - jitter / 10.0));
    }

    /// Schedules a pass after `when`. Other daemons may be retrying too, so it waits for its turn.
    pub(super) fn retry_after(&mut self, when: Instant) {
        self.timer = self.timer.min(when + self.turn());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(60);

    fn idle(rank: usize, now: Instant) -> Schedule {
        let mut schedule = Schedule { rank, ..Schedule::new(INTERVAL, now - INTERVAL) };
        schedule.record_pass(now, now, |_| true, 0.0);
        schedule
    }

    /// Deletes a Node at each of `deletions`, in ms, under 1,000 daemons of which the first
    /// `broken` do nothing. A pass takes 200 ms. Returns the rank and the time of each pass that
    /// found work, and so would have written.
    fn writers(broken: usize, deletions: &[u64]) -> Vec<(usize, Duration)> {
        let zero = Instant::now() + INTERVAL * 2;
        let mut daemons: Vec<_> = (broken..1000).map(|rank| idle(rank, zero)).collect();
        let mut deletions =
            deletions.iter().map(|&ms| zero + Duration::from_millis(ms)).enumerate().peekable();
        let mut unlisted_at = BTreeMap::<String, Option<Instant>>::new();
        let mut writers = Vec::new();
        loop {
            let (next, now) =
                daemons.iter().map(Schedule::due).enumerate().min_by_key(|&(_, due)| due).unwrap();
            if let Some((node, at)) = deletions.next_if(|&(_, at)| at <= now) {
                unlisted_at.insert(node.to_string(), None);
                daemons.iter_mut().for_each(|daemon| daemon.node_deleted(node.to_string(), at));
                continue;
            }
            if deletions.peek().is_none()
                && unlisted_at.values().all(|at| at.is_some_and(|at| at <= now))
            {
                return writers;
            }
            let (daemon, end) = (&mut daemons[next], now + Duration::from_millis(200));
            let mut wrote = false;
            for (node, at) in &mut unlisted_at {
                if at.is_none_or(|at| at > now) && !daemon.leaves_to_others(node, now) {
                    at.get_or_insert(end);
                    wrote = true;
                }
            }
            writers.extend(wrote.then_some((daemon.rank, now - zero)));
            daemon.record_pass(now, end, |node| unlisted_at[node].is_none_or(|at| at > now), 0.0);
        }
    }

    #[test]
    fn one_deletion_makes_one_of_a_thousand_daemons_write() {
        assert_eq!(writers(0, &[0]), [(0, SETTLE)]);
    }

    #[test]
    fn steady_deletions_are_batched_and_stay_with_the_first_daemon() {
        let writers = writers(0, &Vec::from_iter((0..20).map(|n| n * 300)));
        assert!(writers.iter().all(|&(rank, _)| rank == 0), "{writers:?}");
        assert!(writers.len() <= 6 + BURST as usize + 1, "{writers:?}");
    }

    #[test]
    fn next_in_line_stands_in_for_broken_daemons() {
        assert_eq!(writers(1, &[0]), [(1, SETTLE + STEP)]);
        let writers = writers(63, &[0]);
        assert_eq!(writers[0], (63, SETTLE + STEP * 6));
        assert!(writers.len() <= 5, "{writers:?}");
    }

    #[test]
    fn deletion_during_a_pass_prompts_another() {
        let start = Instant::now() + INTERVAL * 2;
        let mut schedule = idle(0, start);
        schedule.node_deleted("n".to_owned(), start + SETTLE);
        schedule.record_pass(start, start + SETTLE * 2, |_| false, 0.0);
        assert_eq!(schedule.due(), start + SETTLE * 2);
    }

    #[test]
    fn later_daemons_look_unprompted_less_often() {
        let now = Instant::now() + INTERVAL * 2;
        assert_eq!(
            [0, 1, 1023].map(|rank| idle(rank, now).due() - now),
            [INTERVAL, INTERVAL * 2, INTERVAL * 11]
        );
    }
}
