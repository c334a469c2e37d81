//! The little of gRPC that a forwarder needs: message framing, statuses and time-outs.
//!
//! tonic is measurably slower here; docs/architecture.md has the figures.

use std::fmt;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::RecvStream;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

/// containerd's own limit.
pub(crate) const LARGEST_MESSAGE: usize = 16 << 20;
pub(crate) const LARGEST_HEADERS: u32 = 64 << 10;
/// How much of one stream a peer may send before it is read.
pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
/// Many streams' worth, so that a few that are read slowly do not stall the rest.
pub(crate) const CONNECTION_WINDOW: u32 = 64 << 20;

pub(crate) const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
pub(crate) const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");

/// A flag for compression and a length.
const PREFIX: usize = 5;
/// This program's messages can quote a key or a guest, so they are cut to this many characters.
const LONGEST_OWN_MESSAGE: usize = 1000;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(u32);

impl Code {
    pub(crate) const OK: Self = Self(0);
    pub(crate) const CANCELED: Self = Self(1);
    pub(crate) const INVALID_ARGUMENT: Self = Self(3);
    pub(crate) const DEADLINE_EXCEEDED: Self = Self(4);
    pub(crate) const NOT_FOUND: Self = Self(5);
    pub(crate) const RESOURCE_EXHAUSTED: Self = Self(8);
    pub(crate) const FAILED_PRECONDITION: Self = Self(9);
    pub(crate) const UNIMPLEMENTED: Self = Self(12);
    pub(crate) const INTERNAL: Self = Self(13);
    pub(crate) const UNAVAILABLE: Self = Self(14);

    /// One of a fixed few, whatever number a guest sends.
    pub(crate) fn name(self) -> &'static str {
        const NAMES: &str = "OK Canceled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists \
            PermissionDenied ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal \
            Unavailable DataLoss Unauthenticated";
        NAMES.split(' ').nth(self.0 as usize).unwrap_or("Unknown")
    }
}

/// How a call ended. A guest's message and details stay as they were on the wire.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Status {
    pub(crate) code: Code,
    message: Option<HeaderValue>,
    details: Option<HeaderValue>,
}

impl Status {
    pub(crate) const OK: Self = Self { code: Code::OK, message: None, details: None };

    pub(crate) fn new(code: Code, message: impl fmt::Display) -> Self {
        let message: String = format!("{message:#}").chars().take(LONGEST_OWN_MESSAGE).collect();
        let message =
            HeaderValue::try_from(utf8_percent_encode(message.trim(), ESCAPED).to_string()).ok();
        Self { code, message, details: None }
    }

    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let code = Code(headers.get(STATUS)?.to_str().ok()?.parse().ok()?);
        // HTTP/2 forbids white space around a value, and a strict caller would refuse it.
        let valid = |name| {
            headers
                .get(name)
                .filter(|value| value.as_bytes().trim_ascii() == value.as_bytes())
                .cloned()
        };
        Some(Self { code, message: valid(MESSAGE), details: valid(DETAILS) })
    }

    pub(crate) fn into_headers(self) -> HeaderMap {
        let values =
            [(STATUS, Some(self.code.0.into())), (MESSAGE, self.message), (DETAILS, self.details)];
        values.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.code.name())?;
        self.message.iter().try_for_each(|message| {
            write!(f, ": {}", percent_decode(message.as_bytes()).decode_utf8_lossy())
        })
    }
}

impl From<h2::Error> for Status {
    fn from(error: h2::Error) -> Self {
        match error.reason() {
            Some(h2::Reason::CANCEL) => {
                Self::new(Code::CANCELED, "the other side cancelled the call")
            }
            _ => Self::new(Code::UNAVAILABLE, format_args!("the connection failed: {error}")),
        }
    }
}

pub(crate) fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?;
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

/// Uses the finest unit that needs at most eight digits, and rounds up.
pub(crate) fn format_timeout(timeout: Duration) -> String {
    const LARGEST: u128 = 99_999_999;
    let units = [(1, 'u'), (1000, 'm'), (1_000_000, 'S'), (3_600_000_000, 'H')];
    let microseconds = timeout.as_nanos().div_ceil(1000);
    let counts = units.map(|(size, unit)| (microseconds.div_ceil(size).max(1), unit));
    let (count, unit) =
        counts.into_iter().find(|&(count, _)| count <= LARGEST).unwrap_or((LARGEST, 'H'));
    format!("{count}{unit}")
}

pub(crate) fn frame(message: &[u8]) -> Bytes {
    let mut framed = BytesMut::with_capacity(PREFIX + message.len());
    framed.put_u8(0);
    framed.put_u32(message.len() as u32);
    framed.put_slice(message);
    framed.freeze()
}

/// Reads the messages of a request or a reply.
pub(crate) struct Messages {
    pub(crate) stream: RecvStream,
    /// Grows with what arrives, not with what a length claims.
    buffer: BytesMut,
}

impl Messages {
    pub(crate) fn new(stream: RecvStream) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(message) = unframe(&mut self.buffer)? {
                return Ok(Some(message));
            }
            match self.stream.data().await.transpose()? {
                Some(data) => {
                    self.stream.flow_control().release_capacity(data.len())?;
                    self.buffer.extend_from_slice(&data);
                }
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Status::new(Code::INTERNAL, "a stream ended inside a message")),
            }
        }
    }
}

pub(crate) fn unframe(buffer: &mut BytesMut) -> Result<Option<Bytes>, Status> {
    let Some(&[compressed, ref length @ ..]) = buffer.first_chunk::<PREFIX>() else {
        return Ok(None);
    };
    let length = u32::from_be_bytes(*length) as usize;
    if compressed != 0 {
        return Err(Status::new(Code::INTERNAL, "a message is compressed, which is not supported"));
    }
    if length > LARGEST_MESSAGE {
        let message = format_args!("a message of {length} bytes is over the limit of 16 MiB");
        return Err(Status::new(Code::RESOURCE_EXHAUSTED, message));
    }
    if buffer.len() < PREFIX + length {
        return Ok(None);
    }
    buffer.advance(PREFIX);
    Ok(Some(buffer.split_to(length).freeze()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_any_split() {
        let sent = [&b"first"[..], b"", b"third"];
        let wire: Vec<u8> = sent.iter().flat_map(|message| frame(message)).collect();
        for size in 1..=wire.len() {
            let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
            for piece in wire.chunks(size) {
                buffer.extend_from_slice(piece);
                received.extend(std::iter::from_fn(|| unframe(&mut buffer).unwrap()));
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn timeout_is_never_shortened_or_too_long_to_write() {
        for microseconds in [1, 99_999_999, 100_000_001, 1 << 40, 1 << 55] {
            let timeout = Duration::from_micros(microseconds);
            let written = format_timeout(timeout);
            let read = parse_timeout(&written.parse().unwrap()).unwrap();
            assert!(
                written.len() <= 9 && (timeout..=timeout.mul_f64(1.001)).contains(&read),
                "{written}"
            );
        }
        for bad in ["", "S", "5", "5s", "-5S", "99999999999S"] {
            assert_eq!(parse_timeout(&bad.parse().unwrap()), None);
        }
    }

    #[test]
    fn own_message_survives_as_a_header() {
        let status = Status::new(Code::NOT_FOUND, "100% gone\r\né");
        assert_eq!(
            Status::from_headers(&status.into_headers()).unwrap().to_string(),
            "NotFound: 100% gone\r\né"
        );
    }
}
