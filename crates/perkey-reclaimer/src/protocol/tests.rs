//! Single rules of the protocol. The interleavings are left to `crate::model`.

use super::*;

fn names(names: &[&str]) -> Names {
    names.iter().map(|&name| name.to_owned()).collect()
}

fn me() -> Entry {
    Entry::new("me", "my-node")
}

/// Lists me, and each of `peers` on a Node of the same name.
fn ledger(peers: &[&str], claims: &[(&str, &str)]) -> Ledger {
    Ledger {
        entries: [me()]
            .into_iter()
            .chain(peers.iter().map(|&peer| Entry::new(peer, peer)))
            .collect(),
        claims: claims.iter().map(|&(peer, holder)| (peer.to_owned(), holder.to_owned())).collect(),
        room: 1000,
    }
}

fn router(reached: &[&str]) -> RouterView {
    RouterView { name: "me".to_owned(), reached: names(reached), owners: Some(names(&["me"])) }
}

fn plan(ledger: &Ledger, missing: &[&str], router: &RouterView) -> Plan {
    Plan::new(&me(), ledger, &names(missing), Some(router))
}

fn look(pass: &mut Pass, ledger: Ledger, missing: &[&str], router: RouterView) -> Vec<Note> {
    assert_eq!(pass.request(), Request::Read);
    pass.advance(Reply::Ledger(ledger));
    let notes = pass.advance(Reply::Missing(names(missing)));
    if pass.request() == Request::AskRouter { pass.advance(Reply::Router(router)) } else { notes }
}

/// A pass that has just stored its claim on `x`.
fn claimed_x() -> Pass {
    let mut pass = Pass::new(me(), true);
    look(&mut pass, ledger(&["x", "b"], &[]), &["x"], router(&[]));
    pass.advance(Reply::Written);
    pass
}

#[test]
fn one_write_claims_many_and_one_finishes_many() {
    let mut pass = Pass::new(me(), true);
    let claimed = ledger(&["x", "y"], &[("x", "me"), ("y", "me")]);
    look(&mut pass, ledger(&["x", "y"], &[]), &["x", "y"], router(&[]));
    assert_eq!(pass.request(), Request::Write(&claimed));
    pass.advance(Reply::Written);
    assert_eq!(look(&mut pass, claimed, &["x", "y"], router(&[])), []);
    for peer in ["x", "y"] {
        assert_eq!(pass.request(), Request::TakeOver(peer));
        pass.advance(Reply::Taken { addresses: 8 });
    }
    assert_eq!(pass.request(), Request::Write(&ledger(&[], &[])));
    assert_eq!(pass.advance(Reply::Written), [Note::Finished(names(&["x", "y"]))]);
    assert_eq!(pass.request(), Request::Stop(&Plan::default()));
}

#[test]
fn recheck_stops_the_takeover_and_says_why() {
    let mine = || ledger(&["x", "b"], &[("x", "me")]);
    let no_ring = RouterView { owners: None, ..router(&[]) };
    let mut without_me = mine();
    without_me.remove("me");
    for (ledger, missing, router, doubt) in [
        (ledger(&["b"], &[]), &["x"][..], router(&[]), Doubt::Unlisted),
        (ledger(&["x", "b"], &[("x", "b")]), &["x"], router(&[]), Doubt::ClaimLost),
        (mine(), &[], router(&[]), Doubt::Alive),
        (mine(), &["x"], router(&["x"]), Doubt::Reached),
        (mine(), &["x"], no_ring, Doubt::Blocked(Obstacle::NoRing)),
        (mine(), &["x", "my-node"], router(&[]), Doubt::Blocked(Obstacle::NoNode)),
        (without_me, &["x"], router(&[]), Doubt::Blocked(Obstacle::Unlisted)),
    ] {
        let mut pass = claimed_x();
        assert_eq!(
            look(&mut pass, ledger, missing, router),
            [Note::Dropped("x".to_owned(), doubt)]
        );
        assert!(matches!(pass.request(), Request::Stop(_)), "{pass:?}");
    }
}

#[test]
fn takeover_of_nothing_counts_only_if_the_ring_agrees() {
    for (owners, finishes) in
        [(Some(names(&["me"])), true), (Some(names(&["x"])), false), (None, false)]
    {
        let mut pass = claimed_x();
        look(&mut pass, ledger(&["x"], &[("x", "me")]), &["x"], router(&[]));
        pass.advance(Reply::Taken { addresses: 0 });
        pass.advance(Reply::Router(RouterView { owners, ..router(&[]) }));
        assert_eq!(pass.request() == Request::Write(&ledger(&[], &[])), finishes, "{pass:?}");
    }
}

#[test]
fn failed_takeover_keeps_its_claim_and_holds_up_no_other() {
    let mut pass = Pass::new(me(), true);
    look(&mut pass, ledger(&["x", "y"], &[("x", "me"), ("y", "me")]), &["x", "y"], router(&[]));
    pass.advance(Reply::Failed);
    pass.advance(Reply::Taken { addresses: 8 });
    assert_eq!(pass.request(), Request::Write(&ledger(&["x"], &[("x", "me")])));
}

#[test]
fn claim_is_taken_only_from_a_holder_that_cannot_act() {
    let mut ledger = ledger(&["x", "h"], &[("x", "h")]);
    let verdict = |ledger: &Ledger, missing, reached| {
        plan(ledger, missing, &router(reached)).dead["x"].clone()
    };
    assert_eq!(verdict(&ledger, &["x"], &[]), Verdict::Held("h".to_owned()));
    assert_eq!(verdict(&ledger, &["x", "h"], &["h"]), Verdict::HolderReached("h".to_owned()));
    assert_eq!(verdict(&ledger, &["x", "h"], &[]), Verdict::Claim);

    ledger.entries[2].node = me().node;
    assert_eq!(verdict(&ledger, &["x"], &["h"]), Verdict::HolderReached("h".to_owned()));
    assert_eq!(verdict(&ledger, &["x"], &[]), Verdict::Claim);

    ledger.entries.pop();
    assert_eq!(verdict(&ledger, &["x"], &[]), Verdict::Claim);
}

#[test]
fn holder_goes_on_when_the_node_comes_back_with_a_peer_that_it_reaches() {
    let mut ledger = ledger(&["x"], &[("x", "me")]);
    ledger.entries.push(Entry::new("successor", "x"));
    assert_eq!(
        plan(&ledger, &[], &router(&["successor"])).dead,
        [("x".to_owned(), Verdict::TakeOver)].into()
    );
    assert_eq!(plan(&ledger, &[], &router(&["successor", "x"])).dead["x"], Verdict::Reached);
    assert!(plan(&ledger, &[], &router(&[])).dead.is_empty());
    ledger.claims.clear();
    assert!(
        plan(&ledger, &[], &router(&["successor"])).dead.is_empty(),
        "an unclaimed one is its successor's job"
    );
}

#[test]
fn peer_listed_twice_lives_if_either_entry_does() {
    let mut ledger = ledger(&["x"], &[]);
    ledger.entries.push(Entry::new("x", "elsewhere"));
    assert!(plan(&ledger, &["x"], &router(&[])).dead.is_empty());
    assert_eq!(plan(&ledger, &["x", "elsewhere"], &router(&[])).dead["x"], Verdict::Claim);
}

#[test]
fn router_of_another_name_is_an_obstacle() {
    let router = RouterView { name: "other".to_owned(), ..router(&[]) };
    assert_eq!(
        plan(&ledger(&["x"], &[]), &["x"], &router).obstacle,
        Some(Obstacle::OtherRouter("other".to_owned()))
    );
}

#[test]
fn batch_fits_the_room_that_is_left() {
    let plan = plan(&ledger(&["x", "y", "z"], &[]), &["x", "y", "z"], &router(&[]));
    assert_eq!([0, 2, 9].map(|room| plan.batch(room).len()), [1, 2, 3]);
}
