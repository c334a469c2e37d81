//! Two workers reconcile one Service. Each looks for its load balancer and makes one if there is none.
//! Without a lock both see none, and the cloud ends up with two.

use std::time::Duration;

use perkey::KeyedMutex;
use tokio::sync::Mutex;
use tokio::time::sleep;

const LATENCY: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Cloud {
    load_balancers: Mutex<Vec<String>>,
}

impl Cloud {
    async fn has(&self, name: &str) -> bool {
        let found = self.load_balancers.lock().await.iter().any(|existing| existing == name);
        sleep(LATENCY).await;
        found
    }

    async fn create(&self, name: &str) {
        self.load_balancers.lock().await.push(name.to_owned());
    }
}

async fn reconcile(cloud: &Cloud, locks: Option<&KeyedMutex<String>>, service: &str) {
    let _guard = match locks {
        Some(locks) => Some(locks.lock(service).await),
        None => None,
    };
    if !cloud.has(service).await {
        cloud.create(service).await;
    }
}

async fn load_balancers_made(locks: Option<&KeyedMutex<String>>) -> usize {
    let cloud = Cloud::default();
    tokio::join!(reconcile(&cloud, locks, "web"), reconcile(&cloud, locks, "web"));
    cloud.load_balancers.into_inner().len()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!("load balancers without the lock: {}", load_balancers_made(None).await);
    println!(
        "load balancers with the lock:    {}",
        load_balancers_made(Some(&KeyedMutex::new())).await
    );
}

#[tokio::test(start_paused = true)]
async fn only_the_lock_prevents_the_duplicate() {
    assert_eq!(load_balancers_made(None).await, 2);
    assert_eq!(load_balancers_made(Some(&KeyedMutex::new())).await, 1);
}
