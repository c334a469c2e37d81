//! What about an etcd cluster would weaken a promise.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Etcd;
use super::client::Route;
use super::messages::{MemberStatus, MemberStatusReply, Range};
use crate::Finding;
use crate::protocol::failure::{Failure, FailureKind};
use crate::protocol::step::Attempt;

/// Two of these, one after the other, fit the time that the driver gives.
const REPLY_TIME: Duration = Duration::from_secs(3);

const DEFAULT_QUOTA: i64 = 2 << 30;

/// A younger cluster may just not have reached its first compaction.
const UNCOMPACTED_REVISIONS: i64 = 10_000;

pub(super) async fn collect(etcd: &Etcd) -> Result<Vec<Finding>, Failure> {
    let route = |number| etcd.client.route(Attempt { number, silence: None });
    let routes: Vec<_> = (0..etcd.servers).map(route).collect();
    let statuses = join_all(routes.iter().map(|route| async {
        let status = timeout(REPLY_TIME, route.send(MemberStatus {})).await;
        status.unwrap_or_else(|_| Err(Failure::unknown("no answer in time")))
    }))
    .await;

    let (mut members, mut silent, mut answering) = (vec![], vec![], None);
    for (route, status) in routes.iter().zip(statuses) {
        match status {
            Ok(status) => members.push(status),
            // Some releases keep the status for the root role. All of them are newer than the lease fault.
            Err(failure) if failure.kind == FailureKind::Refused => {}
            Err(failure) => {
                silent.push((route.endpoint(), failure));
                continue;
            }
        }
        answering = Some(route);
    }
    let Some(route) = answering else { return silent.pop().map_or(Ok(vec![]), |(_, it)| Err(it)) };

    let mut findings = judge(&members);
    findings.extend(silent.iter().map(|(endpoint, failure)| Finding {
        problem: format!(
            "the member {endpoint} does not serve, so the cluster outlasts one failure fewer ({})",
            failure.cause.trim_start_matches(&format!("{endpoint}: "))
        ),
        remedy: "bring it back, or correct the store's address".into(),
    }));
    findings.extend(timeout(REPLY_TIME, compaction(etcd, route)).await.ok().flatten());
    Ok(findings)
}

fn judge(members: &[MemberStatusReply]) -> Vec<Finding> {
    let mut findings = vec![];
    let versions: BTreeSet<_> = members.iter().map(|member| member.version.as_str()).collect();
    findings.extend(versions.into_iter().filter(|it| has_lease_fault(it)).map(|version| {
        Finding {
            problem: format!(
                "in etcd {version} a leader that stalls on its disk can end every lease early, \
             so a holder may overlap its successor"
            ),
            remedy: "upgrade each member to at least 3.4.31, 3.5.13 or 3.6; \
                 until then have the protected resource check the token"
                .into(),
        }
    }));

    let errors: BTreeSet<_> = members.iter().flat_map(|member| &member.errors).collect();
    let make_room = "compact and defragment it (etcdctl compact, etcdctl defrag), or raise --quota-backend-bytes";
    findings.extend(errors.iter().map(|error| Finding {
        problem: format!("etcd reports \"{}\", and may refuse every claim", error.trim()),
        remedy: match error.contains("NOSPACE") {
            true => format!("{make_room}; then run etcdctl alarm disarm"),
            false => {
                "see etcdctl alarm list and etcdctl endpoint status, and mend the member".into()
            }
        },
    }));

    if errors.is_empty()
        && let Some(problem) = members.iter().find_map(nearly_full)
    {
        findings.push(Finding { problem, remedy: make_room.into() });
    }
    findings
}

/// Whether a deposed leader of this version revokes leases: <https://github.com/etcd-io/etcd/issues/15247>.
pub(super) fn has_lease_fault(version: &str) -> bool {
    let mut numbers = version.split(['.', '-', '+']).map(|number| number.parse::<u32>().ok());
    match std::array::from_fn(|_| numbers.next().flatten()) {
        [Some(3), Some(5), Some(patch)] => patch < 13,
        [Some(3), Some(4), Some(patch)] => patch < 31,
        [Some(3), Some(minor), _] => minor < 4,
        _ => false,
    }
}

fn nearly_full(member: &MemberStatusReply) -> Option<String> {
    let (quota, which) = match member.quota_bytes {
        // Beyond the default without an alarm, the quota has been raised to an unknown size.
        0 if member.database_bytes > DEFAULT_QUOTA => return None,
        0 => (DEFAULT_QUOTA, "the default quota"),
        quota => (quota, "its quota"),
    };
    (quota > 0 && member.database_bytes >= quota / 5 * 4).then(|| {
        let [used, quota] = [member.database_bytes, quota].map(|bytes| bytes >> 20);
        format!("the database takes {used} MiB of {which}, {quota} MiB; when it is full, etcd refuses every claim")
    })
}

/// etcd does not tell how it is set to compact. But a read of the first revision fails once it has.
async fn compaction(etcd: &Etcd, route: &Route<'_>) -> Option<Finding> {
    let first = Range { revision: 1, ..etcd.layout.void("").range() };
    let revisions = route.send(first).await.ok()?.header.revision;
    (revisions >= UNCOMPACTED_REVISIONS).then(|| Finding {
        problem: format!(
            "etcd has never compacted its {revisions} revisions; each claim adds to them, until the database is full"
        ),
        remedy: "start each member with --auto-compaction-retention=1h".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_fault_ends_with_3_4_31_and_3_5_13() {
        for version in ["3.3.27", "3.4.16", "3.4.30", "3.5.0-beta.4", "3.5.12"] {
            assert!(has_lease_fault(version), "{version}");
        }
        for version in ["3.4.31", "3.5.13", "3.5.21", "3.6.0", "4.0.0", "", "three"] {
            assert!(!has_lease_fault(version), "{version}");
        }
    }

    #[test]
    fn database_is_nearly_full_from_four_fifths_of_a_quota_that_can_be_known() {
        let problem = |used: i64, quota: i64| {
            let (database_bytes, quota_bytes) = (used << 20, quota << 20);
            let member = MemberStatusReply { database_bytes, quota_bytes, ..Default::default() };
            judge(&[member]).pop().map(|finding| finding.problem)
        };
        assert!(problem(1700, 0).unwrap().contains("1700 MiB of the default quota, 2048 MiB"));
        assert!(problem(7000, 8192).unwrap().contains("7000 MiB of its quota, 8192 MiB"));
        for (used, quota) in [(1600, 0), (3000, 0), (1700, 8192), (1700, -1)] {
            assert_eq!(problem(used, quota), None, "{used} of {quota}");
        }
    }
}
