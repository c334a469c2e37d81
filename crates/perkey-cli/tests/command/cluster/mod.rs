//! The command on etcd and on Kubernetes.

mod access;
mod commands;
mod fault_run;
mod history;
pub(crate) mod server;
