//! Redis and Valkey, beside a lock made with `redis-cli` and one durable write.

use std::process::Command;

use perkey_claim::Store;
use perkey_testing::Redis;
use redis::AsyncConnectionConfig;

use crate::{Bench, compare_calls, compare_commands, run};

/// The usual lock, without the renewals and the check of ownership that would make it safe.
const LOCK: &str = r#"until [ "$(redis-cli -p $1 SET k $$ NX EX 15)" = OK ]; do sleep 0.01; done
/bin/true; redis-cli -p $1 DEL k"#;

pub(crate) fn measure(bench: &Bench) {
    for (name, program) in [("Redis", "redis-server"), ("Valkey", "valkey-server")] {
        let server = Redis::builder().program(program).set("appendfsync", "always").start();
        let (address, port) = (server.store_address(), server.address().port().to_string());
        let lock = || run(Command::new("sh").args(["-c", LOCK, "sh", &port]));
        let perkey = || run(&mut bench.perkey_run(&address));
        compare_commands(name, "`redis-cli SET NX`", [&lock, &perkey]);

        let store = bench.runtime.block_on(Store::open(&address)).unwrap();
        let client = redis::Client::open(address.as_str()).unwrap();
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let connection = client.get_multiplexed_async_connection_with_config(&config);
        let connection = bench.runtime.block_on(connection).unwrap();
        let set = redis::Cmd::set("bare", "v");
        let bare = || bench.runtime.block_on(set.exec_async(&mut connection.clone())).unwrap();
        compare_calls(name, "one SET", [&bare, &|| bench.claim_and_release(&store)]);
        bench.measure_waiting(name, &[("PERKEY_STORE", address.as_ref())]);
    }
}
