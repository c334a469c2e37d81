//! The methods of `containerd.services.snapshots.v1.Snapshots`, and what is read or edited in their
//! messages.

use std::collections::HashMap;
use std::sync::LazyLock;

use http::Uri;
use prost::Message;

use crate::wire::{Malformed, for_each, for_each_text, put, retain, text};

// Field numbers. This one is in every request.
const SNAPSHOTTER: u32 = 1;
// In a Prepare.
const KEY: u32 = 2;
const LABELS: u32 = 4;
// In a List.
const FILTERS: u32 = 2;
// In a reply to List.
pub(crate) const INFOS: u32 = 1;
// In an info.
pub(crate) const NAME: u32 = 1;

/// The label by which containerd offers a guest a layer to pull, and then looks for it.
const LAZY_PULL: &str = "containerd.io/snapshot.ref";
/// containerd allows 4 KiB a label, so this is room for 256 of the largest.
const LARGEST_INFO: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Method {
    Prepare,
    View,
    Mounts,
    Commit,
    Remove,
    Stat,
    Update,
    List,
    Usage,
    Cleanup,
}

const SERVICE: &str = "/containerd.services.snapshots.v1.Snapshots/";

/// In the order of the variants.
pub(crate) const METHODS: [(Method, &str); 10] = [
    (Method::Prepare, "Prepare"),
    (Method::View, "View"),
    (Method::Mounts, "Mounts"),
    (Method::Commit, "Commit"),
    (Method::Remove, "Remove"),
    (Method::Stat, "Stat"),
    (Method::Update, "Update"),
    (Method::List, "List"),
    (Method::Usage, "Usage"),
    (Method::Cleanup, "Cleanup"),
];

impl Method {
    pub(crate) fn from_path(path: &str) -> Option<Self> {
        let wanted = path.strip_prefix(SERVICE)?;
        METHODS.into_iter().find_map(|(method, name)| (name == wanted).then_some(method))
    }

    pub(crate) fn name(self) -> &'static str {
        METHODS[self as usize].1
    }

    pub(crate) fn url(self) -> Uri {
        static URLS: LazyLock<[Uri; 10]> = LazyLock::new(|| {
            METHODS.map(|(_, name)| {
                format!("http://localhost{SERVICE}{name}").parse().expect("the names are letters")
            })
        });
        URLS[self as usize].clone()
    }

    pub(crate) fn returns_mounts(self) -> bool {
        matches!(self, Self::Prepare | Self::View | Self::Mounts)
    }
}

/// Whether a Prepare is for a layer of an image, which the guest pulls or else containerd unpacks.
pub(crate) fn prepares_a_layer(request: &[u8]) -> Result<bool, Malformed> {
    // containerd puts `NAMESPACE/NUMBER/` in front of its client's key.
    let key = text(request, KEY)?;
    let mut is_layer = key.splitn(3, '/').nth(2).unwrap_or(key).starts_with("extract-");
    for_each(request, LABELS, |label| text(label, 1).map(|name| is_layer |= name == LAZY_PULL))?;
    Ok(is_layer)
}

/// Whether a List looks for a layer that a guest has just pulled.
pub(crate) fn looks_for_a_layer(request: &[u8]) -> Result<bool, Malformed> {
    let mut found = false;
    for_each_text(request, FILTERS, |filter| found |= filter.contains(LAZY_PULL))?;
    Ok(found)
}

pub(crate) fn with_snapshotter(request: &[u8], snapshotter: &str) -> Result<Vec<u8>, Malformed> {
    let mut out = Vec::with_capacity(request.len() + snapshotter.len() + 4);
    put(SNAPSHOTTER, &[snapshotter.as_bytes()], &mut out);
    retain(request, SNAPSHOTTER, |_| false, &mut out)?;
    Ok(out)
}

#[derive(Message)]
struct Info {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    parent: String,
    #[prost(int32, tag = "3")]
    kind: i32,
    #[prost(message, optional, tag = "4")]
    created_at: Option<Timestamp>,
    #[prost(message, optional, tag = "5")]
    updated_at: Option<Timestamp>,
    #[prost(map = "string, string", tag = "6")]
    labels: HashMap<String, String>,
}

#[derive(Message)]
struct Timestamp {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

/// The name of an info that containerd is sure to decode.
pub(crate) fn name_of_valid_info(info: &[u8]) -> Result<String, Malformed> {
    const YEARS_1_TO_9999: std::ops::Range<i64> = -62_135_596_800..253_402_300_800;
    if info.len() > LARGEST_INFO {
        return Err(Malformed);
    }
    // containerd 1.6 checks each time as it is read, even one that a later field replaces.
    for number in [4, 5] {
        for_each(info, number, |time| {
            let Timestamp { seconds, nanos } = Timestamp::decode(time)?;
            (YEARS_1_TO_9999.contains(&seconds) && (0..1_000_000_000).contains(&nanos))
                .then_some(())
                .ok_or(Malformed)
        })?;
    }
    Some(Info::decode(info)?.name).filter(|name| !name.is_empty()).ok_or(Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::tests::{UNKNOWN, field};

    #[test]
    fn only_the_snapshotter_of_a_request_changes() {
        let request = [b"\x0a\x03old\x12\x01k", UNKNOWN, b"\x0a\x05again"].concat();
        assert_eq!(
            with_snapshotter(&request, "new").unwrap(),
            [b"\x0a\x03new\x12\x01k", UNKNOWN].concat()
        );
    }

    #[test]
    fn layer_is_known_by_its_key_or_its_label() {
        let label = |name| field(LABELS, [field(1, name), field(2, "sha256:f0")].concat());
        for (request, expected) in [
            (field(KEY, "a/1/extract-1-x sha256:f0"), true),
            (field(KEY, "extract-1-x sha256:f0"), true),
            ([field(KEY, "a/1/k"), label(LAZY_PULL), label("other")].concat(), true),
            ([field(KEY, "extract-vm/1/k"), label("other")].concat(), false),
        ] {
            assert_eq!(prepares_a_layer(&request), Ok(expected), "{request:?}");
        }
    }

    #[test]
    fn info_that_containerd_would_refuse_is_refused() {
        assert_eq!(
            name_of_valid_info(&[b"\x0a\x01n\x22\x02\x08\x01", UNKNOWN].concat()),
            Ok("n".into())
        );
        let bad_time = b"\x0a\x01n\x22\x06\x10\xff\xff\xff\xff\x07\x22\x02\x10\x00";
        for info in
            [&b""[..], b"\x0a\x01\xff", b"\x0a\x01n\x12\x01\xff", b"\x0a\x01n\x30\x01", bad_time]
        {
            assert_eq!(name_of_valid_info(info), Err(Malformed), "{info:?}");
        }
    }

    #[test]
    fn each_method_has_its_own_path() {
        for (method, _) in METHODS {
            assert_eq!(Method::from_path(method.url().path()), Some(method));
        }
    }
}
