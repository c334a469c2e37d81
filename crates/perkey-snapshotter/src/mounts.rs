//! Keeps the mounts that a guest replies with from working on the host.
//!
//! `vm:` in front of a mount's type makes firecracker-containerd's runtime mount it in the guest,
//! and makes it fail on the host as an unknown file system. That is not enough for the mounts in
//! which Linux ignores the type, or whose source containerd opens first. Those are checked here.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::wire::{self, Malformed};

// Field numbers. This one is in the replies to Prepare, View and Mounts.
const MOUNTS: u32 = 1;
// In a mount.
const TYPE: u32 = 1;
const SOURCE: u32 = 2;
const OPTIONS: u32 = 4;

const IN_GUEST: &[u8] = b"vm:";
/// Real snapshotters reply with one mount.
const MOST_MOUNTS: usize = 1024;
/// Linux's limit.
const LONGEST_PATH: usize = 4096;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it has more than {MOST_MOUNTS} mounts")]
    TooMany,
    #[error(
        "containerd would unpack the layer on the host; the guest's snapshotter must pull it itself, so use an image that it can pull lazily"
    )]
    Unpack,
    #[error("containerd would act on the host for a mount with {0:?}")]
    ActsOnHost(String),
    #[error(
        "its mount's source {0:?} could be a path on the host as well; keep the guest's snapshots in a folder that the host does not have"
    )]
    HostPath(PathBuf),
}

/// The reply with each mount marked as the guest's. `unpacks` says that containerd is about to
/// write a layer to these mounts.
pub(crate) async fn confine(reply: &[u8], unpacks: bool) -> Result<Vec<u8>, Refusal> {
    let (marked, sources) = mark(reply, unpacks)?;
    if sources.is_empty() {
        return Ok(marked);
    }
    // The guest chooses the paths, and a dead network file system would block the thread.
    let search = move || sources.into_iter().find(|source| !is_absent_from_host(source));
    match tokio::task::spawn_blocking(search).await {
        Ok(None) => Ok(marked),
        found => Err(Refusal::HostPath(found.ok().flatten().unwrap_or_default())),
    }
}

/// Also returns the sources that the host would use in spite of the mark.
pub(crate) fn mark(reply: &[u8], unpacks: bool) -> Result<(Vec<u8>, Vec<PathBuf>), Refusal> {
    let (mut out, mut edited) = (Vec::with_capacity(reply.len() + 16), Vec::new());
    let (mut count, mut sources, mut acts_on_host) = (0, Vec::new(), None);
    let walked = wire::walk(reply, MOUNTS, |mount, whole| {
        let Some(mount) = mount else {
            out.extend_from_slice(whole);
            return Ok(());
        };
        count += 1;
        if count > MOST_MOUNTS {
            return Err(Malformed);
        }
        let (kind, mut uses_source) = (wire::text(mount, TYPE)?, false);
        // containerd 2.2 takes the words before a slash, such as `mkdir/`, as steps to carry out.
        if kind.contains('/') {
            acts_on_host = Some(kind);
        }
        wire::for_each_text(mount, OPTIONS, |options| {
            // containerd does not split at commas, but mount(8) does with what `ctr` prints.
            for option in options.split(',') {
                match option {
                    "bind" | "rbind" | "move" | "loop" => uses_source = true,
                    "remount" => acts_on_host = Some(option),
                    _ => {}
                }
            }
        })?;
        if uses_source {
            sources.push(wire::text(mount, SOURCE)?.into());
        }
        edited.clear();
        wire::put(TYPE, &[IN_GUEST, kind.as_bytes()], &mut edited);
        wire::retain(mount, TYPE, |_| false, &mut edited)?;
        wire::put(MOUNTS, &[&edited], &mut out);
        Ok(())
    });
    walked.map_err(|error| if count > MOST_MOUNTS { Refusal::TooMany } else { error.into() })?;
    if let Some(word) = acts_on_host {
        return Err(Refusal::ActsOnHost(word.to_owned()));
    }
    // With no mount at all, containerd unpacks into the bare mount point.
    if unpacks && (count == 0 || !sources.is_empty()) {
        return Err(Refusal::Unpack);
    }
    Ok((out, sources))
}

/// Whether containerd is sure not to find `source`.
fn is_absent_from_host(source: &Path) -> bool {
    let is_plain = source.is_absolute()
        && source.as_os_str().len() < LONGEST_PATH
        && source.components().all(|part| part != Component::ParentDir);
    // These two look different from each process.
    let is_private = |path: PathBuf| path.starts_with("/proc") || path.starts_with("/dev");
    is_plain
        && source.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        && !source.ancestors().filter_map(|path| path.canonicalize().ok()).any(is_private)
}

#[cfg(test)]
mod tests {
    use perkey_testing::Scratch;

    use super::*;
    use crate::wire::tests::{UNKNOWN, field};

    fn reply(kind: &str, source: &str, option: &str) -> Vec<u8> {
        field(MOUNTS, [field(TYPE, kind), field(SOURCE, source), field(OPTIONS, option)].concat())
    }

    #[test]
    fn no_mount_escapes_the_prefix() {
        let mounts: [(&[u8], &[u8]); 3] = [
            (b"\x0a\x04bind", b"\x0a\x07vm:bind"),
            (b"", b"\x0a\x03vm:"),
            (b"\x0a\x01a\x0a\x01b", b"\x0a\x04vm:b"),
        ];
        for (before, after) in mounts {
            let reply =
                |mount| [UNKNOWN, &field(MOUNTS, [mount, UNKNOWN].concat()).repeat(2)].concat();
            assert_eq!(mark(&reply(before), false).unwrap().0, reply(after));
        }
        assert_eq!(mark(b"\x0b\x0a\x01a\x0c", false), Err(Malformed.into()));
        assert_eq!(mark(&field(MOUNTS, "").repeat(1025), false), Err(Refusal::TooMany));
    }

    #[tokio::test]
    async fn mount_that_would_work_on_the_host_is_refused() {
        let folder = Scratch::new();
        let (present, absent) = (folder.path().to_str().unwrap(), folder.join("absent"));
        let absent = absent.to_str().unwrap();
        std::os::unix::fs::symlink("/proc/self", folder.join("link")).unwrap();
        let (linked, up) = (format!("{present}/link/cwd/absent"), format!("{absent}/.."));

        for option in ["bind", "rbind", "ro,bind", "move", "loop"] {
            for source in [present, "", "absent", "/dev/absent", &linked, &up] {
                let refusal = confine(&reply("ext4", source, option), false).await;
                assert_eq!(refusal, Err(Refusal::HostPath(source.into())), "{option}");
            }
            let only_in_guest = reply("bind", absent, option);
            assert_eq!(confine(&only_in_guest, false).await, Ok(reply("vm:bind", absent, option)));
            assert_eq!(confine(&only_in_guest, true).await, Err(Refusal::Unpack));
        }
        for (kind, option, word) in [("ext4", "remount", "remount"), ("a/mkdir/b", "", "a/mkdir/b")]
        {
            let refusal = confine(&reply(kind, absent, option), false).await;
            assert_eq!(refusal, Err(Refusal::ActsOnHost(word.into())));
        }
        assert_eq!(confine(b"", true).await, Err(Refusal::Unpack));
        assert!(confine(&reply("overlay", present, "lowerdir=/bind"), true).await.is_ok());
    }
}
