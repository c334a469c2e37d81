//! Decides which VMs a call goes to.
//!
//! The namespace header decides if there is one. containerd never sends it while it collects
//! garbage, and Debian's build never sends it at all. Then the prefix of the call's key decides.

use crate::grpc::{Code, Status};
use crate::messages::{self, Method};
use crate::namespace::Namespace;
use crate::wire::{self, Malformed};

#[derive(Debug, PartialEq)]
pub(crate) enum Route<'a> {
    To(Namespace),
    ListAll,
    CleanupAll,
    /// To the VMs that listed this name in the last collection, or else by its prefix.
    Remove(&'a str),
    /// To the only VM that listed this name, which has no prefix.
    ToVmThatListed(&'a str),
}

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::new(Code::INVALID_ARGUMENT, format_args!("cannot read the request: {error}"))
    }
}

/// Begins as containerd's own error does.
pub(crate) fn namespace_required(why: impl std::fmt::Display) -> Status {
    Status::new(
        Code::FAILED_PRECONDITION,
        format_args!(
            "namespace is required: the call has no containerd-namespace header, and {why}"
        ),
    )
}

pub(crate) fn by_prefix(key: &str) -> Result<Namespace, Status> {
    Namespace::of_key(key).ok_or_else(|| {
        namespace_required(format_args!("its key does not start with NAMESPACE/: {key:?}"))
    })
}

pub(crate) fn route<'a>(
    method: Method,
    header: Option<&[u8]>,
    request: &'a [u8],
) -> Result<Route<'a>, Status> {
    let Some(header) = header.filter(|header| !header.is_empty()) else {
        return without_header(method, request);
    };
    let header = String::from_utf8_lossy(header);
    Namespace::parse(&header).map(Route::To).ok_or_else(|| {
        let rule = "at most 76 characters: letters and digits, joined by single '.', '_' or '-'";
        Status::new(
            Code::INVALID_ARGUMENT,
            format_args!("a namespace has {rule}; found {header:?}"),
        )
    })
}

fn without_header(method: Method, request: &[u8]) -> Result<Route<'_>, Status> {
    let text = |number| wire::text(request, number);
    match method {
        Method::Prepare | Method::View => by_common_prefix(text(2)?, &[text(3)?]),
        Method::Commit => {
            // A name without the prefix could never be routed again.
            by_prefix(text(2)?)?;
            by_common_prefix(text(3)?, &[text(2)?, text(5)?])
        }
        Method::Mounts => by_common_prefix(text(2)?, &[]),
        Method::Update => {
            let mut name = "";
            wire::for_each(request, 2, |info| {
                wire::text(info, messages::NAME)
                    .map(|given| name = if given.is_empty() { name } else { given })
            })?;
            by_common_prefix(name, &[])
        }
        Method::Stat | Method::Usage => {
            Ok(Namespace::of_key(text(2)?).map_or(Route::ToVmThatListed(text(2)?), Route::To))
        }
        Method::Remove => Ok(Route::Remove(text(2)?)),
        Method::Cleanup => Ok(Route::CleanupAll),
        Method::List => {
            if messages::looks_for_a_layer(request)? {
                return Err(namespace_required(
                    "asking every VM for a lazily pulled layer could bind this namespace to another VM's snapshot; \
                     lazy pulls need a containerd that sends the header, which Debian's does not",
                ));
            }
            Ok(Route::ListAll)
        }
    }
}

/// Routes by `key`, provided that none of the `related` names is another namespace's.
fn by_common_prefix(key: &str, related: &[&str]) -> Result<Route<'static>, Status> {
    let namespace = by_prefix(key)?;
    match related
        .iter()
        .filter_map(|name| Namespace::of_key(name))
        .find(|other| *other != namespace)
    {
        Some(other) => Err(namespace_required(format_args!(
            "it would bind namespace {namespace} to a snapshot of {other}, in another VM"
        ))),
        None => Ok(Route::To(namespace)),
    }
}

#[cfg(test)]
mod tests {
    use Method::*;

    use super::*;

    fn request(fields: &[(u32, &str)]) -> Vec<u8> {
        let mut out = Vec::new();
        fields.iter().for_each(|(number, text)| wire::put(*number, &[text.as_bytes()], &mut out));
        out
    }

    fn to(namespace: &str) -> Result<Route<'static>, Code> {
        Ok(Route::To(Namespace::parse(namespace).unwrap()))
    }

    #[test]
    fn header_decides_for_every_method() {
        let request = request(&[(2, "other/1/k")]);
        for method in [Prepare, View, Mounts, Commit, Remove, Stat, Update, List, Usage, Cleanup] {
            let route =
                |header: &[u8]| route(method, Some(header), &request).map_err(|status| status.code);
            assert_eq!(route(b"k8s.io"), to("k8s.io"));
            assert_eq!(route(&[b'a'; 76]), to(&"a".repeat(76)));
            for bad in [&b"a..b"[..], b"-a", b"a_", b"a b", b"a/b", b"a&b=c", b"\xff", &[b'a'; 77]]
            {
                assert_eq!(route(bad), Err(Code::INVALID_ARGUMENT));
            }
        }
    }

    #[test]
    fn without_a_header_the_keys_decide() {
        const REFUSED: Result<Route, Code> = Err(Code::FAILED_PRECONDITION);
        let check = |method, fields: &[(u32, &str)], expected| {
            for header in [None, Some(&b""[..])] {
                let request = request(fields);
                assert_eq!(
                    route(method, header, &request).map_err(|status| status.code),
                    expected,
                    "{method:?} {fields:?}"
                );
            }
        };
        for method in [Prepare, View] {
            check(method, &[(2, "a/1/with spaces/and slashes")], to("a"));
            check(method, &[(2, "a/2/k"), (3, "a/1/p")], to("a"));
            check(method, &[(2, "a/2/k"), (3, "sha256:f0")], to("a"));
            check(method, &[(2, "a/2/k"), (3, "b/1/p")], REFUSED);
            check(method, &[(2, "b/2/k"), (2, "a/2/k")], to("a"));
            check(method, &[(2, "k"), (3, "a/1/p")], REFUSED);
        }
        check(Commit, &[(2, "a/2/c"), (3, "a/1/k")], to("a"));
        check(Commit, &[(2, "b/2/c"), (3, "a/1/k")], REFUSED);
        check(Commit, &[(2, "c"), (3, "a/1/k")], REFUSED);
        check(Commit, &[(2, "a/2/c"), (3, "a/1/k"), (5, "b/1/p")], REFUSED);
        check(Update, &[(2, "\x0a\x05a/1/k")], to("a"));
        check(Update, &[(2, "\x0a\x09sha256:f0")], REFUSED);
        check(Mounts, &[(2, "a/1/k")], to("a"));
        check(Mounts, &[(2, "sha256:f0")], REFUSED);
        check(Mounts, &[(2, "../1/k")], REFUSED);
        for method in [Stat, Usage] {
            check(method, &[(2, "a/1/k")], to("a"));
            check(method, &[(2, "sha256:f0")], Ok(Route::ToVmThatListed("sha256:f0")));
        }
        check(Remove, &[(2, "a/1/k")], Ok(Route::Remove("a/1/k")));
        check(Cleanup, &[], Ok(Route::CleanupAll));
        check(List, &[], Ok(Route::ListAll));
        check(List, &[(2, "kind==active")], Ok(Route::ListAll));
        check(
            List,
            &[
                (2, "labels.\"containerd.io/snapshot.ref\"==sha256:f0,parent==\"\""),
                (2, "kind==active"),
            ],
            REFUSED,
        );
    }
}
