//! The properties of the parsers.

use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue};
use perkey_fuzz::Parser;
use prost::Message;
use tokio::io::{AsyncReadExt, BufReader};

use crate::config::Config;
use crate::grpc::{self, Status};
use crate::messages::{self, METHODS, Method};
use crate::route::{Route, route};
use crate::wire::tests::{UNKNOWN, field};
use crate::wire::{self, Malformed};
use crate::{mounts, resolver, vsock};

const CONFIG: &str = include_str!("../../../deploy/snapshotter/config.toml");
const SHORT_CONFIG: &str = "[snapshotter]
proxy.address.resolver = { type = 'http', address = 'https://me:hunter2@h:1/a' }
listener = { type = 'tcp', address = '[::1]:7000' }
dialer.timeout = '+1.5h30m7\u{3bc}s'
metrics = { enable = true, host = '[::]', port_range = '9000-9999', service_discovery.port = '80' }";
const RESOLVER_REPLY: &str =
    r#"{"address":"/a\u0001","snapshotter_port":"10000","metrics_port":7,"labels":{"a":"b"}}"#;

#[test]
fn any_input_is_read_or_refused() {
    let longest_varint = b"\x48\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01";
    let message = [&field(2, "é"), UNKNOWN, &field(2, ""), longest_varint, &field(1 << 28, "")];
    let label = |number| field(number, [field(1, "a"), field(2, "b")].concat());
    let request = [field(1, "demux"), field(2, "vm-1/2/k"), field(3, "vm-1/1/p"), label(4)];
    let update = field(2, field(messages::NAME, "vm-1/2/k"));
    let info = [&field(messages::NAME, "a/1/k"), UNKNOWN, &field(4, b"\x08\x01"), &label(6)];
    let mount =
        |kind, option| field(1, [field(1, kind), field(2, "/a"), field(4, option)].concat());
    let reply = [&mount("bind", "rbind"), UNKNOWN, &mount("overlay", "ro")];
    let frames = [&b"first"[..], b"", &[7; 300]].map(grpc::frame);
    perkey_fuzz::run([
        Parser::of_text("config", &[CONFIG, SHORT_CONFIG], config),
        Parser::of_bytes("resolver's reply", &[RESOLVER_REPLY], resolver_reply),
        Parser::of_bytes("handshake", &["OK 1073741824\nfirst\nframe"], handshake),
        Parser::of_bytes("gRPC frames", &[frames.concat()], grpc_frames),
        Parser::of_bytes("gRPC time-out", &["99999999m", "5S", "1H", "100n"], grpc_timeout),
        Parser::of_bytes("gRPC status", &["5\n100%25 gone%0D%C3%A9\nCAU"], grpc_status),
        Parser::of_bytes("protobuf", &[message.concat()], protobuf),
        Parser::of_bytes("request", &[request.concat(), update], any_request),
        Parser::of_bytes("info", &[info.concat()], any_info),
        Parser::of_bytes("mounts", &[reply.concat()], any_mounts),
    ]);
}

/// The settings are usable, and their summary has no password.
fn config(text: &str) -> Option<()> {
    let config = Config::parse(text, &mut Vec::new()).ok()?;
    let limits =
        [config.dialer.timeout, config.call_timeout, config.lock_timeout, config.gc_timeout];
    assert!(!limits.contains(&Duration::ZERO) && config.resolver.has_host());
    assert!(config.metrics.as_ref().is_none_or(|metrics| !metrics.ports.is_empty()));
    let mut other = Config::parse(text, &mut Vec::new()).unwrap();
    other.resolver.set_password(Some("other")).unwrap();
    assert_eq!(config.to_string(), other.to_string());
    Some(())
}

fn resolver_reply(body: &[u8]) -> Option<()> {
    let socket = resolver::parse(body).ok()?.socket;
    assert!(!socket.is_empty() && !socket.contains('\0'));
    Some(())
}

/// Only the `OK` line is consumed, in whatever pieces the answer arrives.
fn handshake(answer: &[u8]) -> Option<()> {
    let end = answer.iter().take(vsock::LONGEST_LINE).position(|&byte| byte == b'\n');
    let expected = end.filter(|_| answer.starts_with(b"OK ")).map(|end| &answer[end + 1..]);
    for size in [1, 5, vsock::LONGEST_LINE] {
        let (mut stream, mut rest) = (BufReader::with_capacity(size, answer), Vec::new());
        let is_accepted = vsock::read_ok_line(&mut stream).now_or_never().unwrap().is_ok();
        stream.read_to_end(&mut rest).now_or_never().unwrap().unwrap();
        assert_eq!(is_accepted.then_some(&rest[..]), expected);
    }
    expected.map(drop)
}

fn grpc_frames(bytes: &[u8]) -> Option<()> {
    let (mut buffer, mut again) = (BytesMut::from(bytes), Vec::new());
    while let Ok(Some(message)) = grpc::unframe(&mut buffer) {
        again.extend_from_slice(&grpc::frame(&message));
    }
    assert_eq!([&again, &buffer[..]].concat(), bytes);
    buffer.is_empty().then_some(())
}

/// A time-out that is passed on is valid, and is not cut short within a lifetime.
fn grpc_timeout(bytes: &[u8]) -> Option<()> {
    let read = grpc::parse_timeout(&HeaderValue::from_bytes(bytes).ok()?)?;
    let written = grpc::format_timeout(read);
    let again = grpc::parse_timeout(&written.parse().unwrap()).unwrap();
    assert!(written.len() <= 9 && again >= read.min(Duration::from_secs(u32::MAX.into())));
    Some(())
}

/// The lines are a status, a message and details.
fn grpc_status(bytes: &[u8]) -> Option<()> {
    let mut headers = HeaderMap::new();
    let names = ["grpc-status", "grpc-message", "grpc-status-details-bin"];
    for (name, value) in names.into_iter().zip(bytes.split(|&byte| byte == b'\n')) {
        headers.insert(name, HeaderValue::from_bytes(value).ok()?);
    }
    let guests = Status::from_headers(&headers)?;
    for status in [Status::new(guests.code, &guests), guests] {
        assert_eq!(Status::from_headers(&status.clone().into_headers()), Some(status));
    }
    Some(())
}

/// prost is the judge.
fn protobuf(message: &[u8]) -> Option<()> {
    #[derive(Message)]
    struct Texts {
        #[prost(string, repeated, tag = "2")]
        texts: Vec<String>,
    }
    let (mut texts, mut copy) = (Vec::new(), Vec::new());
    let ours = wire::for_each_text(message, 2, |text| texts.push(text.to_owned()));
    let theirs = Texts::decode(message).map(|read| read.texts);
    assert_eq!(ours.map(|()| texts), theirs.map_err(Malformed::from));
    wire::retain(message, 2, |_| true, &mut copy).ok()?;
    assert_eq!(copy, message);
    Some(())
}

/// A request goes to the namespace of its key, and rewriting it does not change that.
fn any_request(request: &[u8]) -> Option<()> {
    let rewritten = messages::with_snapshotter(request, "stargz").ok()?;
    assert_eq!(wire::text(&rewritten, 1), Ok("stargz"));
    assert_eq!(messages::prepares_a_layer(request), messages::prepares_a_layer(&rewritten));
    for (method, _) in METHODS {
        let chosen = route(method, None, request);
        assert_eq!(chosen, route(method, None, &rewritten));
        if let (Ok(Route::To(namespace)), false) = (chosen, method == Method::Update) {
            let key = wire::text(request, if method == Method::Commit { 3 } else { 2 }).unwrap();
            assert!(key.starts_with(&format!("{namespace}/")), "{method:?}");
        }
    }
    Some(())
}

/// A valid info has the name by which lists are merged.
fn any_info(info: &[u8]) -> Option<()> {
    let name = messages::name_of_valid_info(info).ok()?;
    assert_eq!(wire::text(info, messages::NAME), Ok(&*name));
    Some(())
}

/// Every mount is marked as the guest's, and the source of every bind is checked.
fn any_mounts(reply: &[u8]) -> Option<()> {
    #[derive(Message)]
    struct Reply {
        #[prost(message, repeated, tag = "1")]
        mounts: Vec<Mount>,
    }
    #[derive(Message, PartialEq)]
    struct Mount {
        #[prost(string, tag = "1")]
        kind: String,
        #[prost(bytes, tag = "2")]
        source: Vec<u8>,
        #[prost(string, repeated, tag = "4")]
        options: Vec<String>,
    }
    let (marked, sources) = mounts::mark(reply, false).ok()?;
    // What prost refuses, containerd refuses too.
    let Reply { mut mounts } = Reply::decode(reply).ok()?;
    for mount in &mut mounts {
        mount.kind.insert_str(0, "vm:");
        if mount.options.iter().any(|option| matches!(&**option, "bind" | "rbind")) {
            assert!(sources.contains(&str::from_utf8(&mount.source).unwrap().into()));
        }
    }
    assert_eq!(Reply::decode(&marked[..]).unwrap().mounts, mounts);
    Some(())
}
