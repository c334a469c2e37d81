//! Why nothing was found: the store's folder is missing, or the key is mistyped. Each hint continues a message.

use std::path::Path;
use std::time::Duration;

use perkey_claim::Store;

/// A hint is not worth a longer wait.
const LISTING_LIMIT: Duration = Duration::from_secs(2);

/// The store's folder, if it is one whose path is text.
pub(super) fn folder(store: &Store) -> Option<&Path> {
    let address = store.address();
    (address.starts_with('/') && !address.contains(char::REPLACEMENT_CHARACTER))
        .then(|| Path::new(address))
}

pub(super) fn is_missing_folder(store: &Store) -> bool {
    folder(store).is_some_and(|folder| matches!(folder.try_exists(), Ok(false)))
}

pub(super) fn for_missing_folder(store: &Store) -> &'static str {
    match is_missing_folder(store) {
        true => "; that folder does not exist, so check --store, PERKEY_STORE and the user",
        false => "",
    }
}

pub(super) async fn for_unknown_key(store: &Store, key: &str) -> String {
    among(store, &all_keys(store).await, key)
}

/// Empty if the store does not list them soon.
pub(super) async fn all_keys(store: &Store) -> Vec<String> {
    let listing = tokio::time::timeout(LISTING_LIMIT, store.list("")).await;
    let Ok(Ok(entries)) = listing else { return vec![] };
    entries.into_iter().flatten().map(|status| status.key().to_owned()).collect()
}

pub(super) fn among(store: &Store, known: &[String], key: &str) -> String {
    match nearest(known.iter().map(String::as_str), key) {
        Some(other) if other != key => format!("; did you mean {other:?}?"),
        _ => for_missing_folder(store).to_owned(),
    }
}

/// The key that is nearest to `typed` by edit distance, ignoring case, if it is only a few typing errors away.
fn nearest<'a>(keys: impl Iterator<Item = &'a str>, typed: &str) -> Option<&'a str> {
    let (lower, length) = (typed.to_lowercase(), typed.chars().count());
    let max_edits = ((length + 1) / 4).min(3);
    let scored = keys
        .filter(|key| key.chars().count().abs_diff(length) <= max_edits)
        .map(|key| (strsim::osa_distance(&key.to_lowercase(), &lower), key != typed, key));
    scored.filter(|(edits, ..)| *edits <= max_edits).min().map(|(.., key)| key)
}

#[test]
fn nearest_key_is_a_typo_away_and_the_key_itself_comes_first() {
    let keys = ["Nightly", "nightly", "nightly-report", "weekly"];
    let find = |typed| nearest(keys.into_iter(), typed);
    assert_eq!([find("wekely"), find("WEEKLY"), find("weekly ")], [Some("weekly"); 3]);
    assert_eq!(find("nightly"), Some("nightly"));
    assert_eq!(find("nighty-reprot"), Some("nightly-report"));
    assert_eq!([find("daily"), find("night")], [None; 2]);
}
