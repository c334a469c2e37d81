//! A real containerd drives the program through `ctr`, and a second one stores the guests' snapshots.
//!
//! Both run in a mount namespace of their own, so that no mount can be left behind.

use std::path::{Path, PathBuf};
use std::process::Command;

use futures_util::StreamExt;
use perkey_testing::{Process, eventually};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::UnixStream;

use crate::lab::Lab;
use crate::lab::grpc::{Client, field};
use crate::lab::vm::{OK, SNAPSHOTTER_PORT, Vm};

struct Containerd {
    socket: PathBuf,
    _process: Process,
}

fn with_private_mounts(program: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", program]).env_remove("NOTIFY_SOCKET");
    command
}

impl Containerd {
    async fn start(lab: &Lab, name: &str, extra: &str) -> Self {
        let folder = lab.folder.join(name);
        let socket = folder.join("sock");
        let unused = [
            "grpc.v1.cri",
            "internal.v1.opt",
            "snapshotter.v1.aufs",
            "snapshotter.v1.btrfs",
            "snapshotter.v1.zfs",
            "snapshotter.v1.devmapper",
        ];
        let config = format!(
            "version = 2\nroot = {:?}\nstate = {:?}\ndisabled_plugins = {:?}\ngrpc.address = {socket:?}\n{extra}",
            folder.join("root"),
            folder.join("state"),
            unused.map(|plugin| format!("io.containerd.{plugin}")),
        );
        let config = lab.folder.write(format!("{name}.toml"), config);
        let mut process = Process::spawn(
            with_private_mounts("containerd").arg("--config").arg(config),
            folder.with_extension("log"),
        );
        eventually("containerd is up", async || {
            assert_eq!(process.exit_status(), None, "this test needs root");
            process.log().contains("successfully booted")
        })
        .await;
        Self { socket, _process: process }
    }

    async fn ctr(&self, namespace: &str, arguments: &str) -> String {
        let mut command = with_private_mounts("ctr");
        command
            .arg("--address")
            .arg(&self.socket)
            .args(["--timeout=2m", "--namespace", namespace])
            .args(arguments.split(' '));
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        assert!(output.status.success(), "ctr {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The namespace's snapshots, as `NAMESPACE/KEY` without containerd's counter, sorted.
    async fn stored(&self, namespace: &str) -> Vec<String> {
        let table = self.ctr(namespace, "snapshots --snapshotter native ls").await;
        let key = |line: &str| {
            let parts = Vec::from_iter(line.split(' ').next().unwrap().splitn(3, '/'));
            format!("{}/{}", parts[0], parts[2])
        };
        let mut keys = Vec::from_iter(table.lines().skip(1).map(key));
        keys.sort();
        keys
    }

    /// Makes one of this daemon's namespaces the snapshotter of `vm`.
    async fn back(&self, vm: &Vm, namespace: &'static str) {
        // Without a lease, this daemon's own collector would delete the snapshots.
        self.ctr(namespace, "leases create --id keep --expires 0").await;
        let client = Client::new(&self.socket);
        vm.on("*", move |call| {
            let client = client.clone();
            async move {
                let headers = [("containerd-namespace", namespace), ("containerd-lease", "keep")];
                Ok(client
                    .open(&call.method, &headers, [call.message, field(1, "native")].concat())
                    .await?
                    .boxed())
            }
        });
    }
}

fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, *contents).unwrap();
    }
    archive.into_inner().unwrap()
}

fn image_of_two_layers() -> Vec<u8> {
    let layers = [tar(&[("lower", b"1")]), tar(&[("upper", b"2")])];
    let digest = |layer| {
        Sha256::digest(layer)
            .iter()
            .fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
    };
    let architecture =
        std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    let config = json!({ "architecture": architecture, "os": "linux", "rootfs": { "type": "layers", "diff_ids": layers.each_ref().map(digest) } });
    let manifest = json!([{ "Config": "config.json", "RepoTags": ["example.test/two:1"], "Layers": ["1/layer.tar", "2/layer.tar"] }]);
    tar(&[
        ("1/layer.tar", &layers[0]),
        ("2/layer.tar", &layers[1]),
        ("config.json", config.to_string().as_bytes()),
        ("manifest.json", manifest.to_string().as_bytes()),
    ])
}

/// The folder in `mount -t vm:bind FOLDER /mnt -o …`.
fn source(mount: &str) -> &Path {
    Path::new(mount.strip_prefix("mount -t vm:bind ").expect(mount).split(' ').next().unwrap())
}

#[tokio::test]
#[ignore = "needs containerd and root"]
async fn ctr_works_in_two_namespaces_and_collection_empties_the_guests() {
    let lab = Lab::start(&[]).await;
    let plugin = format!("[proxy_plugins.demux]\ntype = 'snapshot'\naddress = {:?}", lab.socket);
    let (host, guests) = tokio::join!(
        Containerd::start(&lab, "host", &plugin),
        Containerd::start(&lab, "guests", "")
    );
    let image = lab.folder.write("image.tar", image_of_two_layers());
    let snapshots = async |namespace, arguments: &str| {
        host.ctr(namespace, &format!("snapshots --snapshotter demux {arguments}")).await
    };
    let vms = [("vm1", lab.vm("vm1")), ("vm2", lab.vm("vm2"))];

    for (name, vm) in &vms {
        guests.back(vm, name).await;
        snapshots(name, "prepare k1").await;
        std::fs::write(source(&snapshots(name, "mounts /mnt k1").await).join("owner"), name)
            .unwrap();
        snapshots(name, "commit c1 k1").await;
        snapshots(name, "prepare k2 c1").await;
        // Nothing refers to a view, so it is used in the same command, before a collection can take it.
        let view = snapshots(name, "view --target /mnt v1 c1").await;
        assert!(source(&view).is_absolute() && view.contains("ro"), "{view}");
        // Collects it now, since `ls` fails if a snapshot goes while it runs.
        host.ctr(name, "leases create --id collect").await;
        host.ctr(name, "leases rm --sync collect").await;
        assert_eq!(
            std::fs::read_to_string(source(&snapshots(name, "mounts /mnt k2").await).join("owner"))
                .unwrap(),
            *name
        );
        assert!(snapshots(name, "usage k2").await.contains("KiB"));
        snapshots(name, "label c1 containerd.io/snapshot/colour=green").await;
        assert!(snapshots(name, "info c1").await.contains("green"));
        assert!(String::from_utf8_lossy(&vm.calls("Update")[0].message).contains("green"));

        host.ctr(name, &format!("images import --snapshotter demux {}", image.display())).await;
        let listed = snapshots(name, "ls").await;
        let top = listed.lines().find(|line| line.matches("sha256:").count() == 2).expect(&listed);
        let mount = snapshots(
            name,
            &format!("prepare --target /mnt container {}", top.split(' ').next().unwrap()),
        )
        .await;
        assert!(source(&mount).join("lower").exists() && source(&mount).join("upper").exists());
    }

    for (name, _) in &vms {
        let stored = guests.stored(name).await;
        assert!(
            stored.iter().all(|key| key.starts_with(name))
                && stored.contains(&format!("{name}/k2")),
            "{stored:?}"
        );
        assert_eq!(stored.iter().filter(|key| key.contains("sha256:")).count(), 2);
        snapshots(name, "rm k2 container").await;
        host.ctr(name, "images rm --sync example.test/two:1").await;
        eventually("only c1 is left", async || guests.stored(name).await == [format!("{name}/c1")])
            .await;
    }
    assert!(vms.iter().all(|(_, vm)| !vm.calls("Cleanup").is_empty()));
}

/// Elsewhere the guest's side is tonic. Here the relay leads straight to Go's gRPC server.
#[tokio::test]
#[ignore = "needs containerd and root"]
async fn go_server_in_the_guest_is_understood() {
    let lab = Lab::start(&[]).await;
    let (guest, vm) = (Containerd::start(&lab, "guest", "").await, lab.vm("a"));
    let socket = guest.socket.clone();
    vm.script(SNAPSHOTTER_PORT, move |mut stream| {
        let socket = socket.clone();
        async move {
            stream.write_all(OK).await?;
            copy_bidirectional(&mut stream, &mut UnixStream::connect(socket).await?).await.map(drop)
        }
    });
    for _ in 0..5 {
        let status = lab.client.stat("a").await.unwrap_err();
        let expected = format!("snapshotter not loaded: {}", vm.socket.display());
        assert!(
            status.code() == tonic::Code::InvalidArgument && status.message().contains(&expected),
            "{status}"
        );
    }
}
