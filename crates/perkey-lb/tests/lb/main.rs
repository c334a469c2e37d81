//! The `perkey-lb` binary against a real API server, with the shipped RBAC, and a simulated cloud.

#![allow(clippy::unwrap_used)]

mod adoption;
mod annotations;
mod bed;
mod commands;
mod creation;
mod fault_run;
mod floating_ips;
mod layout;
mod leadership;
mod nodes;
mod replica;
mod sweep;
mod trouble;
mod upstream;
