use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::Error;

const FORMS: &str = "give a folder's path, file:///path, etcd://host:port or k8s://namespace";

/// Where a store is.
///
/// Anything that looks like a mistyped cluster address is refused: as a folder it would work on each machine and
/// exclude nobody.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Address {
    /// An absolute path.
    Folder(PathBuf),
}

impl Address {
    /// No error repeats the address, which may hold a password.
    pub(crate) fn parse(address: &OsStr) -> Result<Self, Error> {
        let wrong = |fault: &str| Err(Error::invalid(format!("the store's address {fault}")));
        let text = address.to_string_lossy();
        if text.is_empty() {
            return wrong(&format!("is empty; {FORMS}"));
        }
        if text.trim() != text || text.contains(char::is_control) {
            return wrong("has white space around it or a control character in it; remove that");
        }
        let first_part = text.split('/').next().unwrap_or_default();
        let Some((scheme, _)) = first_part.split_once(':') else {
            if first_part.starts_with(['~', '$', '"', '\'']) {
                return wrong("starts with text that only a shell expands; write the path out");
            }
            return folder(address.into());
        };
        let Some(rest) = text[scheme.len()..].strip_prefix("://") else {
            return wrong(&format!("has a colon but no \"://\"; {FORMS} (./a:b is a folder)"));
        };
        match scheme.to_ascii_lowercase().as_str() {
            "file" => match rest.strip_prefix("localhost").unwrap_or(rest) {
                path if path.starts_with('/') && address.to_str().is_some() => {
                    let bytes = percent_encoding::percent_decode_str(path).collect();
                    folder(OsString::from_vec(bytes).into())
                }
                _ => wrong("is not a local file URL; write file:///path, with three slashes"),
            },
            _ => wrong(&format!("has the unknown scheme {scheme:?}; {FORMS}")),
        }
    }
}

fn folder(path: PathBuf) -> Result<Address, Error> {
    // Absolute, so that a later change of the working folder does not move the store.
    std::path::absolute(&path).map(Address::Folder).map_err(|e| Error::unusable(path.display(), e))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Address, Error> {
        Address::parse(text.as_ref())
    }

    #[test]
    fn paths_and_file_urls_are_folders() {
        for text in ["/a b/c:d", "file:///a%20b/c:d", "FILE://localhost/a b/c:d"] {
            assert_eq!(parse(text).unwrap(), Address::Folder("/a b/c:d".into()));
        }
        let here = std::env::current_dir().unwrap();
        assert_eq!(parse("./a:b").unwrap(), Address::Folder(here.join("a:b")));
    }

    #[test]
    fn near_misses_are_never_taken_for_a_folder() {
        let misses =
            ["", " ", "/a\r", "~/a", "$HOME/a", "etcd:/h", "h:2379", "redis://h", "file://a/b"];
        for text in misses {
            assert!(matches!(parse(text), Err(Error::Invalid { .. })), "{text:?}");
        }
    }

    #[test]
    fn errors_do_not_repeat_a_password() {
        for text in ["redis://me:hunter2@h", "me:hunter2@h", "etcd://me:hunter2@h:1 "] {
            assert!(!parse(text).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
