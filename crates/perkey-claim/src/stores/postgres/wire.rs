//! A connection's bytes on their way to tokio-postgres, which has no limit on a reply and does not tell the process id
//! that the server announced.

use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::stores::steps::lock;

const MAX_REPLY_BYTES: u64 = 64 << 20;

const READY_FOR_QUERY: u8 = b'Z';
const NOTIFICATION: u8 = b'A';
const BACKEND_KEY_DATA: u8 = b'K';

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// Follows the server's messages: a tag, a length that counts itself, and a body.
#[derive(Debug, Default)]
pub(super) struct Incoming {
    /// The tag, the length and up to four bytes of the body.
    head: Vec<u8>,
    /// What is still to come of the body.
    left: usize,
    reply_bytes: u64,
    pub(super) process_id: Option<i32>,
    pub(super) last_heard: Option<Instant>,
}

impl Incoming {
    pub(super) fn feed(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let in_header = self.head.len() < 5;
            let wanted = if in_header { 5 - self.head.len() } else { self.left };
            let (piece, rest) = bytes.split_at(wanted.min(bytes.len()));
            self.head.extend(piece.iter().take(9 - self.head.len()));
            bytes = rest;
            let Some(&[tag, a, b, c, d]) = self.head.first_chunk() else { break };
            if in_header {
                let length = u32::from_be_bytes([a, b, c, d]);
                if length < 4 || self.reply_bytes + u64::from(length) > MAX_REPLY_BYTES {
                    return Err(io::Error::other("the reply is over 64 MiB, or not PostgreSQL's"));
                }
                self.reply_bytes += if tag == NOTIFICATION { 0 } else { u64::from(length) };
                self.left = length as usize - 4;
            } else {
                self.left -= piece.len();
            }
            if self.left == 0 {
                match (tag, self.head[5..].try_into()) {
                    (READY_FOR_QUERY, _) => self.reply_bytes = 0,
                    (BACKEND_KEY_DATA, Ok(id)) => self.process_id = Some(i32::from_be_bytes(id)),
                    _ => {}
                }
                self.head.clear();
            }
        }
        Ok(())
    }
}

pub(super) struct Wire {
    /// Above TLS, if there is any.
    pub(super) socket: Box<dyn Socket>,
    /// Absent without TLS.
    pub(super) binding: Mutex<Option<ChannelBinding>>,
    pub(super) incoming: Arc<Mutex<Incoming>>,
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        std::task::ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        let mut incoming = lock(&self.incoming);
        incoming.last_heard = Some(Instant::now());
        Poll::Ready(incoming.feed(&buffer.filled()[before..]))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl TlsStream for Wire {
    /// A login asks once.
    fn channel_binding(&self) -> ChannelBinding {
        lock(&self.binding).take().unwrap_or_else(ChannelBinding::none)
    }
}

/// Tells tokio-postgres that the handshake has been made.
pub(super) struct AlreadyEncrypted;

impl TlsConnect<Wire> for AlreadyEncrypted {
    type Stream = Wire;
    type Error = io::Error;
    type Future = Ready<io::Result<Wire>>;

    fn connect(self, wire: Wire) -> Self::Future {
        ready(Ok(wire))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::seeded;
    use super::*;

    fn message(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn process_id_is_found_however_the_bytes_are_cut(
            bodies in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..5),
            id: i32,
            cut in 1..30_usize,
        ) {
            let others: Vec<_> = bodies.iter().flat_map(|body| message(b'S', body)).collect();
            let key = message(BACKEND_KEY_DATA, &[id.to_be_bytes(), *b"KKKK"].concat());
            let mut incoming = Incoming::default();
            for piece in [&others[..], &key, &others, &message(READY_FOR_QUERY, b"I")].concat().chunks(cut) {
                incoming.feed(piece).unwrap();
            }
            prop_assert_eq!((incoming.process_id, incoming.reply_bytes), (Some(id), 0));
        }
    }

    #[test]
    fn reply_over_the_limit_is_refused_before_it_is_read() {
        assert!(Incoming::default().feed(b"HTTP/1.1 400").is_err());
        let (mut incoming, row) = (Incoming::default(), message(b'D', &[0; (1 << 20) - 4]));
        assert_eq!((0..100).position(|_| incoming.feed(&row).is_err()), Some(64));
    }
}
