//! What every network store must do when the network fails, and at size.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use perkey_claim::{Error, Once, StopReason, Waiting};
use perkey_testing::eventually;

use super::{LONG_TTL, Pair, SHORT_TTL};
use crate::conformance::{LONG, list, queue};

/// `$pair` gives a [`Pair`], and so does `$flooded`, for the case that floods its server. The attributes go on every
/// test.
macro_rules! faults {
    ($(#[$attribute:meta])* $pair:path) => {
        faults!($(#[$attribute])* $pair, $pair);
    };
    ($(#[$attribute:meta])* $pair:path, $flooded:path) => {
        faults!(@one [$(#[$attribute])*] $flooded: one_process_holds_a_thousand_claims);
        $(#[$attribute])*
        async fn outages() {
            crate::cluster::faults::outages($pair).await;
        }
        faults!(@each [$(#[$attribute])*] $pair:
            grant_whose_reply_was_lost_is_found
            record_whose_reply_was_lost_is_found
            request_dropped_in_flight_leaves_nothing
            hundred_waiters_each_get_a_turn
        );
    };
    (@each $attributes:tt $pair:path: $($case:ident)*) => {
        $(faults!(@one $attributes $pair: $case);)*
    };
    (@one [$($attribute:tt)*] $pair:path: $case:ident) => {
        $($attribute)*
        async fn $case() {
            let case = crate::cluster::faults::$case($pair().await);
            tokio::time::timeout(crate::conformance::LONG * 2, case).await.expect("the case hung");
        }
    };
}

/// These cases spend their time waiting, so they run side by side. They are about a store's connections: the
/// simulation has the rest.
pub(super) async fn outages(pair: impl AsyncFn() -> Pair) {
    let [a, b, c, d] = [pair().await, pair().await, pair().await, pair().await];
    let e = pair().await;
    let cases = async {
        tokio::join!(
            silenced_connection_is_replaced(a),
            cut_off_holder_is_lost_before_its_successor_starts(b),
            waiter_hears_of_an_outage_and_outlasts_it(c),
            unreachable_store_is_an_error_before_queueing(d),
            waiter_too_slow_for_its_ttl_lets_a_healthy_one_pass(e),
        )
    };
    tokio::time::timeout(LONG, cases).await.expect("a case hung");
}

async fn silenced_connection_is_replaced(pair: Pair) {
    let claim = pair.remote.claim("held").ttl(SHORT_TTL).acquire().await.unwrap();
    let ahead = pair.direct.claim("awaited").ttl(SHORT_TTL).acquire().await.unwrap();
    let waiter = queue(pair.remote.claim("awaited").ttl(SHORT_TTL)).await;
    claim.renewed().await;
    pair.proxy.strand();
    ahead.release().await.unwrap();
    waiter.await.unwrap().unwrap().release().await.unwrap();
    claim.renewed().await;
    assert_eq!(claim.stop_reason(), None);
    pair.direct.revoke("held", Duration::ZERO).await.unwrap_err();
    assert_eq!(claim.stopping().await, StopReason::Revoked);
}

async fn cut_off_holder_is_lost_before_its_successor_starts(pair: Pair) {
    let former = pair.remote.claim("k").ttl(SHORT_TTL).once(Once::ever()).acquire().await.unwrap();
    let waiter = queue(pair.direct.claim("k").ttl(LONG_TTL)).await;
    pair.proxy.drop_traffic();
    let successor = waiter.await.unwrap().unwrap();
    assert_eq!(former.stop_reason(), Some(StopReason::Unconfirmed));
    assert_eq!(former.lost().now_or_never(), Some(()));
    assert!(successor.token() > former.token());

    pair.proxy.heal();
    assert!(!pair.direct.check("k", former.token()).await.unwrap());
    assert!(matches!(former.succeed().await, Err(Error::Lost)));
    assert!(pair.direct.check("k", successor.token()).await.unwrap());
    assert_eq!(list(&pair.direct, "").await[0].success(), None);
}

async fn waiter_hears_of_an_outage_and_outlasts_it(pair: Pair) {
    let claim = pair.direct.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    let (sender, mut outages) = tokio::sync::mpsc::unbounded_channel();
    let request = pair.remote.claim("k").ttl(SHORT_TTL).on_wait(move |news| {
        sender.send(matches!(news, Waiting::Outage(_))).ok();
    });
    let waiter = tokio::spawn(request.acquire());
    assert_eq!(outages.recv().await, Some(false));
    pair.proxy.refuse();
    assert_eq!(outages.recv().await, Some(true));
    pair.proxy.heal();
    assert_eq!(outages.recv().await, Some(false));
    let token = claim.token();
    claim.release().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().token() > token);
}

async fn waiter_too_slow_for_its_ttl_lets_a_healthy_one_pass(pair: Pair) {
    let claim = pair.direct.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    let slow = queue(pair.remote.claim("k").ttl(Duration::from_secs(3))).await;
    let healthy = queue(pair.direct.claim("k").ttl(LONG_TTL)).await;
    pair.proxy.delay(Duration::from_millis(600));
    claim.release().await.unwrap();
    let claim = healthy.await.unwrap().unwrap();
    assert!(!slow.is_finished());
    pair.proxy.heal();
    claim.release().await.unwrap();
    drop(slow.await.unwrap().unwrap());
}

/// Leaves a connection open, so that a request can be sent without hearing from the server first.
async fn warm_up(pair: &Pair) -> perkey_claim::Claim {
    let claim = pair.remote.claim("warm").ttl(LONG_TTL).acquire().await.unwrap();
    join_all((0..8).map(|_| pair.remote.holders("warm"))).await;
    claim
}

pub(super) async fn grant_whose_reply_was_lost_is_found(pair: Pair) {
    let _warm = warm_up(&pair).await;
    pair.proxy.lose_replies();
    let request = tokio::spawn(pair.remote.claim("k").ttl(LONG_TTL).no_wait().acquire());
    eventually("the write", async || !list(&pair.direct, "k").await.is_empty()).await;
    pair.proxy.heal();
    let claim = request.await.unwrap().unwrap();
    let status = list(&pair.direct, "k").await.remove(0);
    assert_eq!((status.holders()[0].token(), status.waiters().len()), (Some(claim.token()), 0));
    claim.release().await.unwrap();
    assert_eq!(list(&pair.direct, "k").await, []);
}

pub(super) async fn record_whose_reply_was_lost_is_found(pair: Pair) {
    let claim = pair.remote.claim("k").ttl(LONG_TTL).once(Once::ever()).acquire().await.unwrap();
    let _warm = warm_up(&pair).await;
    pair.proxy.lose_replies();
    let recording = tokio::spawn(claim.succeed());
    let successor = pair.direct.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    assert!(!recording.is_finished());
    pair.proxy.heal();
    recording.await.unwrap().unwrap();
    assert!(pair.direct.check("k", successor.token()).await.unwrap());
}

pub(super) async fn request_dropped_in_flight_leaves_nothing(pair: Pair) {
    let _warm = warm_up(&pair).await;
    pair.proxy.lose_replies();
    let request = tokio::spawn(pair.remote.claim("k").ttl(LONG_TTL).acquire());
    eventually("the write", async || !list(&pair.direct, "k").await.is_empty()).await;
    request.abort();
    request.await.unwrap_err();
    pair.proxy.heal();
    eventually("the withdrawal", async || list(&pair.direct, "k").await.is_empty()).await;
}

async fn unreachable_store_is_an_error_before_queueing(pair: Pair) {
    pair.proxy.drop_traffic();
    let error = pair.remote.claim("k").acquire().await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    assert!(error.to_string().contains(&pair.proxy.address().to_string()), "{error}");
}

pub(super) async fn one_process_holds_a_thousand_claims(pair: Pair) {
    let ttl = Duration::from_secs(120);
    let claim = |number| pair.direct.claim(format!("k{number}")).ttl(ttl).acquire();
    let claims: Vec<_> =
        join_all((0..1000).map(claim)).await.into_iter().map(Result::unwrap).collect();
    join_all(claims.iter().map(|claim| claim.renewed())).await;
    assert!(claims.iter().all(|claim| claim.stop_reason().is_none()));
    assert_eq!(list(&pair.direct, "").await.len(), 1000);
    stream::iter(claims)
        .for_each_concurrent(100, async |claim| claim.release().await.unwrap())
        .await;
    assert_eq!(list(&pair.direct, "").await, []);
}

pub(super) async fn hundred_waiters_each_get_a_turn(pair: Pair) {
    let first = pair.direct.claim("k").ttl(LONG_TTL).acquire().await.unwrap();
    let (sender, mut waiting) = tokio::sync::mpsc::unbounded_channel();
    let inside = AtomicBool::new(false);
    let turn = async |number: u32| {
        let sender = sender.clone();
        let request = pair.direct.claim("k").ttl(LONG_TTL).on_wait(move |_| {
            sender.send(number).ok();
        });
        let claim = request.acquire().await.unwrap();
        assert!(!inside.swap(true, SeqCst), "two holders");
        tokio::task::yield_now().await;
        inside.store(false, SeqCst);
        let token = claim.token();
        claim.release().await.unwrap();
        token
    };
    let start = async {
        let mut seen = std::collections::HashSet::new();
        while seen.len() < 100 {
            seen.insert(waiting.recv().await);
        }
        first.release().await.unwrap();
    };
    let (tokens, ()) = tokio::join!(join_all((0..100).map(turn)), start);
    assert_eq!(tokens.into_iter().collect::<std::collections::HashSet<_>>().len(), 100);
}
