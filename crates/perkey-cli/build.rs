//! Links `perkey` for a quick start, since it starts once for every job.

use std::env::var;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_native = var("HOST") == var("TARGET");
    if !is_native || !var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        return;
    }
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|all| all.contains("crt-static"));

    // At a fixed address, as Go programs are, no table of the cluster stores is relocated for a run on a folder.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    if is_static {
        println!("cargo::rustc-link-arg-bins=-static");
    } else if let Some(folder) = unwinder_folder() {
        // With the unwinder linked in, libgcc_s is not loaded.
        println!("cargo::rustc-link-search=native={folder}");
        println!("cargo::rustc-link-lib=static:+whole-archive=gcc_eh");
    }
}

fn unwinder_folder() -> Option<String> {
    let output = Command::new("cc").arg("-print-file-name=libgcc_eh.a").output().ok()?;
    let path = String::from_utf8(output.stdout).ok()?;
    let path = Some(Path::new(path.trim())).filter(|path| path.is_absolute() && path.exists())?;
    Some(path.parent()?.to_str()?.to_owned())
}
