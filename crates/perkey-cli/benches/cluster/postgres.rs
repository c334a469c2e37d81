//! PostgreSQL, beside `psql` with an advisory lock and one durable write.

use std::process::Command;

use perkey_claim::Store;
use perkey_testing::Postgres;

use crate::{Bench, compare_calls, compare_commands, run};

pub(crate) fn measure(bench: &Bench) {
    let mut server = Postgres::start();
    server.configure("fsync = on");
    let address = format!("postgres://postgres@{}/postgres", server.address());
    let lock = ["-Xq", "-c", "select pg_advisory_lock(42)", "-c", r"\! /bin/true"];
    let psql = || run(Command::new(server.psql_program()).arg(&address).args(lock));
    let perkey = || run(&mut bench.perkey_run(&address));
    compare_commands("PostgreSQL", "`psql`", [&psql, &perkey]);

    let store = bench.runtime.block_on(Store::open(&address)).unwrap();
    let connecting = tokio_postgres::connect(&address, tokio_postgres::NoTls);
    let (client, connection) = bench.runtime.block_on(connecting).unwrap();
    bench.runtime.spawn(connection);
    server.sql("create table bare (id int primary key, n bigint); insert into bare values (1, 0)");
    let update = "update bare set n = n + 1 where id = 1";
    let bare = || bench.runtime.block_on(client.batch_execute(update)).unwrap();
    let claim = || bench.claim_and_release(&store);
    compare_calls("PostgreSQL", "one update", [&bare, &claim]);
    bench.measure_waiting("PostgreSQL", &[("PERKEY_STORE", address.as_ref())]);
}
