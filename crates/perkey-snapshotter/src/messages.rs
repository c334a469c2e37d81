//! Reads and edits the messages of `containerd.services.snapshots.v1.Snapshots` on the wire, so that
//! fields which this program does not know stay where they are.

use std::collections::HashMap;

use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

/// Of every request.
const SNAPSHOTTER: u32 = 1;
/// Of the replies to Prepare, View and Mounts.
const MOUNTS: u32 = 1;
/// Of a mount.
const TYPE: u32 = 1;
/// Of a reply to List.
pub(crate) const INFOS: u32 = 1;
/// Of an info.
pub(crate) const NAME: u32 = 1;

/// Tells firecracker-containerd's runtime to mount inside the guest.
const IN_GUEST: &[u8] = b"vm:";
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
const METHODS: [(Method, &str); 10] = [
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

    pub(crate) fn url(self) -> String {
        ["http://localhost", SERVICE, self.name()].concat()
    }

    pub(crate) fn returns_mounts(self) -> bool {
        matches!(self, Self::Prepare | Self::View | Self::Mounts)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not a valid message of containerd's snapshot service")]
pub(crate) struct Malformed;

impl From<prost::DecodeError> for Malformed {
    fn from(_: prost::DecodeError) -> Self {
        Self
    }
}

/// Calls `visit` with the contents of each field numbered `wanted`, and with `None` for the others,
/// along with the field's whole encoding.
fn walk<'a>(
    mut rest: &'a [u8],
    wanted: u32,
    mut visit: impl FnMut(Option<&'a [u8]>, &'a [u8]) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    while !rest.is_empty() {
        let start = rest;
        let (number, kind) = encoding::decode_key(&mut rest)?;
        let mut value = rest;
        encoding::skip_field(kind, number, &mut rest, DecodeContext::default())?;
        let contents = match kind {
            _ if number != wanted => None,
            WireType::LengthDelimited => {
                let length = prost::decode_length_delimiter(&mut value)?;
                Some(value.get(..length).ok_or(Malformed)?)
            }
            _ => return Err(Malformed),
        };
        visit(contents, &start[..start.len() - rest.len()])?;
    }
    Ok(())
}

/// Calls `visit` with the contents of each field numbered `number`.
pub(crate) fn for_each<'a>(
    message: &'a [u8],
    number: u32,
    mut visit: impl FnMut(&'a [u8]) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    walk(message, number, |contents, _| contents.map_or(Ok(()), &mut visit))
}

/// A string field. As in any decoder, the last of several counts and an absent one is empty.
pub(crate) fn text(message: &[u8], number: u32) -> Result<&str, Malformed> {
    let mut last = "";
    for_each(message, number, |contents| {
        str::from_utf8(contents).map(|text| last = text).or(Err(Malformed))
    })?;
    Ok(last)
}

/// Copies a message without those fields numbered `number` that `keep` turns down.
pub(crate) fn retain<'a>(
    message: &'a [u8],
    number: u32,
    mut keep: impl FnMut(&'a [u8]) -> bool,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    walk(message, number, |contents, whole| {
        if contents.is_none_or(&mut keep) {
            out.extend_from_slice(whole);
        }
        Ok(())
    })
}

pub(crate) fn put(number: u32, pieces: &[&[u8]], out: &mut Vec<u8>) {
    encoding::encode_key(number, WireType::LengthDelimited, out);
    encoding::encode_varint(pieces.iter().map(|piece| piece.len() as u64).sum(), out);
    pieces.iter().for_each(|piece| out.extend_from_slice(piece));
}

pub(crate) fn with_snapshotter(request: &[u8], snapshotter: &str) -> Result<Vec<u8>, Malformed> {
    let mut out = Vec::with_capacity(request.len() + snapshotter.len() + 4);
    put(SNAPSHOTTER, &[snapshotter.as_bytes()], &mut out);
    retain(request, SNAPSHOTTER, |_| false, &mut out)?;
    Ok(out)
}

/// Marks every mount as the guest's. One that slipped through unmarked would be mounted on the host.
pub(crate) fn with_mounts_in_guest(reply: &[u8]) -> Result<Vec<u8>, Malformed> {
    let (mut out, mut edited) = (Vec::with_capacity(reply.len() + 16), Vec::new());
    walk(reply, MOUNTS, |mount, whole| {
        let Some(mount) = mount else {
            out.extend_from_slice(whole);
            return Ok(());
        };
        edited.clear();
        put(TYPE, &[IN_GUEST, text(mount, TYPE)?.as_bytes()], &mut edited);
        retain(mount, TYPE, |_| false, &mut edited)?;
        put(MOUNTS, &[&edited], &mut out);
        Ok(())
    })?;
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

    /// Field 9 in each wire type: a varint, 64 bits, bytes, a group and 32 bits.
    const UNKNOWN: &[u8] = b"\x48\x81\x00\x4912345678\x4a\x01x\x4b\x08\x01\x4c\x4d1234";

    fn field(number: u32, pieces: &[&[u8]]) -> Vec<u8> {
        let mut out = Vec::new();
        put(number, pieces, &mut out);
        out
    }

    #[test]
    fn only_the_snapshotter_of_a_request_changes() {
        let request = [b"\x0a\x03old\x12\x01k", UNKNOWN, b"\x0a\x05again"].concat();
        assert_eq!(
            with_snapshotter(&request, "new").unwrap(),
            [b"\x0a\x03new\x12\x01k", UNKNOWN].concat()
        );
    }

    #[test]
    fn no_mount_escapes_the_prefix() {
        let mounts: [(&[u8], &[u8]); 3] = [
            (b"\x0a\x04bind", b"\x0a\x07vm:bind"),
            (b"", b"\x0a\x03vm:"),
            (b"\x0a\x01a\x0a\x01b", b"\x0a\x04vm:b"),
        ];
        for (before, after) in mounts {
            let reply = |mount| [UNKNOWN, &field(MOUNTS, &[mount, UNKNOWN]).repeat(2)].concat();
            assert_eq!(with_mounts_in_guest(&reply(before)).unwrap(), reply(after));
        }
        assert_eq!(with_mounts_in_guest(b"\x0b\x0a\x01a\x0c"), Err(Malformed));
    }

    #[test]
    fn damaged_reply_is_refused_or_still_has_every_prefix() {
        let reply =
            [&field(MOUNTS, &[b"\x0a\x04bind\x12\x01/", UNKNOWN]).repeat(2), UNKNOWN].concat();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut damaged = reply[..rng.usize(1..=reply.len())].to_vec();
            let at = rng.usize(..damaged.len());
            damaged[at] = rng.u8(..);
            if let Ok(edited) = with_mounts_in_guest(&damaged) {
                for_each(&edited, MOUNTS, |mount| {
                    text(mount, TYPE).map(|kind| assert!(kind.starts_with("vm:")))
                })
                .unwrap();
            }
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
            assert_eq!(
                Method::from_path(method.url().parse::<http::Uri>().unwrap().path()),
                Some(method)
            );
        }
    }
}
