//! Protobuf's wire format, for messages whose unknown fields must stay where they are.

/// As in Go's and prost's decoders, groups may nest only so deep.
const DEEPEST_GROUP: u32 = 100;
const LARGEST_FIELD_NUMBER: u32 = (1 << 29) - 1;

// The wire types.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const GROUP_START: u64 = 3;
const GROUP_END: u64 = 4;
const FIXED_32: u64 = 5;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not a valid message of containerd's snapshot service")]
pub(crate) struct Malformed;

impl From<prost::DecodeError> for Malformed {
    fn from(_: prost::DecodeError) -> Self {
        Self
    }
}

fn varint(rest: &mut &[u8]) -> Result<u64, Malformed> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first().ok_or(Malformed)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            // The tenth byte has room for one bit.
            return if shift == 63 && byte > 1 { Err(Malformed) } else { Ok(value) };
        }
    }
    Err(Malformed)
}

fn put_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// A field's number and wire type.
fn key(rest: &mut &[u8]) -> Result<(u32, u64), Malformed> {
    let key = varint(rest)?;
    let number = u32::try_from(key >> 3).ok().filter(|n| (1..=LARGEST_FIELD_NUMBER).contains(n));
    Ok((number.ok_or(Malformed)?, key & 7))
}

/// Consumes the value that follows a key, and returns its contents if it is length-delimited.
fn value<'a>(
    rest: &mut &'a [u8],
    (number, kind): (u32, u64),
    depth: u32,
) -> Result<Option<&'a [u8]>, Malformed> {
    let length = match kind {
        VARINT => return varint(rest).map(|_| None),
        FIXED_64 => 8,
        FIXED_32 => 4,
        DELIMITED => usize::try_from(varint(rest)?).or(Err(Malformed))?,
        GROUP_START if depth < DEEPEST_GROUP => loop {
            match key(rest)? {
                end if end == (number, GROUP_END) => return Ok(None),
                inner => value(rest, inner, depth + 1)?,
            };
        },
        _ => return Err(Malformed),
    };
    let bytes = rest.split_off(..length).ok_or(Malformed)?;
    Ok((kind == DELIMITED).then_some(bytes))
}

/// Calls `visit` with the contents of each field numbered `wanted`, and with `None` for the others,
/// along with the field's whole encoding.
pub(crate) fn walk<'a>(
    mut rest: &'a [u8],
    wanted: u32,
    mut visit: impl FnMut(Option<&'a [u8]>, &'a [u8]) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    while !rest.is_empty() {
        let start = rest;
        let key = key(&mut rest)?;
        let contents = value(&mut rest, key, 0)?;
        let contents = if key.0 == wanted { Some(contents.ok_or(Malformed)?) } else { None };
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

/// Calls `visit` with each value of a repeated string field.
pub(crate) fn for_each_text<'a>(
    message: &'a [u8],
    number: u32,
    mut visit: impl FnMut(&'a str),
) -> Result<(), Malformed> {
    for_each(message, number, |text| str::from_utf8(text).map(&mut visit).or(Err(Malformed)))
}

/// A string field. As in any decoder, the last of several counts and an absent one is empty.
pub(crate) fn text(message: &[u8], number: u32) -> Result<&str, Malformed> {
    let mut last = "";
    for_each_text(message, number, |text| last = text)?;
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

/// Appends a length-delimited field whose contents are the `pieces`.
pub(crate) fn put(number: u32, pieces: &[&[u8]], out: &mut Vec<u8>) {
    put_varint(u64::from(number) << 3 | DELIMITED, out);
    put_varint(pieces.iter().map(|piece| piece.len() as u64).sum(), out);
    pieces.iter().for_each(|piece| out.extend_from_slice(piece));
}

#[cfg(test)]
pub(crate) mod tests {
    use prost::Message;

    use super::*;

    /// Field 9 in each wire type: a varint, 64 bits, bytes, a group and 32 bits.
    pub(crate) const UNKNOWN: &[u8] = b"\x48\x81\x00\x4912345678\x4a\x01x\x4b\x08\x01\x4c\x4d1234";

    pub(crate) fn field(number: u32, contents: impl AsRef<[u8]>) -> Vec<u8> {
        let mut out = Vec::new();
        put(number, &[contents.as_ref()], &mut out);
        out
    }

    #[derive(Message)]
    struct Sample {
        #[prost(string, repeated, tag = "2")]
        texts: Vec<String>,
    }

    #[test]
    fn written_field_is_what_prost_writes() {
        for length in [0, 127, 128, 20_000] {
            let text = "x".repeat(length);
            assert_eq!(field(2, &text), Sample { texts: vec![text] }.encode_to_vec());
        }
    }

    #[test]
    fn groups_nest_a_hundred_deep_and_no_deeper() {
        let nested = |depth| [b"\x4b".repeat(depth), b"\x4c".repeat(depth)].concat();
        let is_read = |depth| text(&nested(depth), 1).is_ok();
        assert_eq!([100, 101, 1_000_000].map(is_read), [true, false, false]);
    }
}
