//! A connection cache. One VM is slow to dial: its two callers share that dial, and nobody else waits.

use std::io;
use std::time::Duration;

use perkey::cache::{Error, Manager, ResourceCache};
use tokio::time::{Instant, sleep};

struct Vms;

struct Connection;

impl Manager for Vms {
    type Key = String;
    type Resource = Connection;
    type Error = io::Error;

    async fn create(&self, vm: &String) -> io::Result<Connection> {
        println!("dialling {vm}");
        sleep(Duration::from_millis(if vm == "slow" { 2000 } else { 10 })).await;
        Ok(Connection)
    }

    async fn close(&self, vm: &String, _connection: Connection) {
        println!("closing {vm}");
    }
}

async fn call(cache: &ResourceCache<Vms>, vm: &str) -> Result<u128, Error<io::Error>> {
    let start = Instant::now();
    let _connection = cache.get(vm).await?;
    let waited = start.elapsed().as_millis();
    println!("a caller of {vm} waited {waited} ms");
    Ok(waited)
}

async fn four_callers() -> Result<[u128; 4], Error<io::Error>> {
    let cache = ResourceCache::builder(Vms).create_timeout(Duration::from_secs(30)).build();
    let waits = tokio::try_join!(
        call(&cache, "slow"),
        call(&cache, "slow"),
        call(&cache, "a"),
        call(&cache, "b")
    )?;
    cache.shutdown().await;
    Ok(waits.into())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error<io::Error>> {
    four_callers().await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn slow_dial_delays_only_its_own_callers() {
    assert_eq!(four_callers().await.unwrap(), [2000, 2000, 10, 10]);
}
