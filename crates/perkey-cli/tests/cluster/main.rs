//! The command on etcd and on Kubernetes.
#![allow(clippy::unwrap_used)]

mod access;
mod commands;
mod fault_run;
mod history;
#[allow(dead_code, reason = "the folder's tests use the rest")]
#[path = "../command/sandbox.rs"]
mod sandbox;
mod server;
