//! What is particular to the command on Redis.

use std::time::Duration;

use perkey_testing::Redis;

use crate::sandbox::{Sandbox, takes_less_than};

const MANUAL: &str = include_str!("../../../../../docs/redis.md");

/// A server with the manual's user, whose password is `hunter2`.
fn server() -> Redis {
    let redis = Redis::builder().set("requirepass", "other").start();
    let user = MANUAL.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    redis.run(&user.replace("PASSWORD", "hunter2"));
    redis
}

#[test]
#[ignore = "needs redis-server"]
fn nightly_job_on_three_hosts_succeeds_once() {
    let (redis, sandbox) = (server(), Sandbox::new());
    let store = MANUAL.lines().find(|line| line.starts_with("PERKEY_STORE=")).unwrap();
    let store =
        store.replace("PASSWORD@cache.internal:6379", &format!("hunter2@{}", redis.address()));
    let command = MANUAL.lines().find_map(|line| line.strip_prefix("30 2 * * * ")).unwrap();
    // The first host to get its turn fails.
    let job =
        "$RUN 'echo start >>log; mkdir failed 2>&- && code=3; echo end >>log; exit ${code:-0}'";
    let command = command.replace("/opt/jobs/nightly.sh", job);
    // It is noon, so that all runs fall on one day.
    let offset = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).hour() - 12;
    let line = format!("env TZ=NOON{offset} {store} {command}");
    let mut codes: Vec<_> = sandbox.run_many(3, &line).iter().map(|ended| ended.code).collect();
    codes.sort_unstable();
    assert_eq!(codes, [0, 0, 3]);
    sandbox.run(&line).is(0, "");
    assert_eq!(sandbox.lines("log"), ["start", "end", "start", "end"]);
}

#[test]
#[ignore = "needs redis-server"]
fn refusals_are_named_before_the_command_starts_and_no_password_is_shown() {
    let (redis, sandbox, primary) = (server(), Sandbox::new(), Redis::start());
    let (at, replica) = (redis.address(), primary.replica_through(primary.address()));
    let store = format!("redis://perkey:hunter2@{at}");
    let check = |store: &str, line: &str, code, says: &str| {
        takes_less_than(Duration::from_secs(10), || {
            let ended = sandbox.run(&format!("env PERKEY_STORE='{store}' perkey {line}"));
            assert!(!format!("{:?}", ended.is(code, says)).contains("hunter"), "{ended:?}");
            assert!(!sandbox.has("ran"), "{line}");
        });
    };
    check(&store, "run --once k -- perkey ls --json", 0, "");
    check(&store, "run --once k -- touch ran", 0, &format!("in redis://{at} was already done"));
    let record: String = redis.query(&["HGET", "perkey:records/k", "success"]);
    assert!(!record.contains("hunter"), "{record}");

    let line = "run --once other -- touch ran";
    check(&format!("redis://perkey:hunter3@{at}"), line, 69, "wrong user name or password");
    check(&format!("{store}?prefix=other"), line, 69, "permission denied");
    check(&format!("{store}?password=hunter2"), line, 2, "unknown option");
    check(&format!("redis+sentinel://:hunter2@{at}"), line, 2, "Redis Sentinel");
    check(&replica.store_address(), line, 69, "is a replica");
    redis.run("CONFIG SET appendonly no");
    check(&store, line, 69, "appendonly yes");
    redis.run("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lfu");
    check(&store, line, 69, "maxmemory-policy");
}
