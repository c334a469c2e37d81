//! containerd's garbage collection, which names no namespace: a List, a Remove of each name that
//! nothing refers to, and a Cleanup.
//!
//! containerd holds up every Prepare until the Removes are done, and gives up the whole pass at most
//! errors. So each VM gets a limited time, and no VM's failure is allowed to fail the pass.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use perkey::cache::Handle;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::grpc::{Code, Status};
use crate::guest::Reply;
use crate::messages::{self, INFOS, NAME};
use crate::metrics::DaemonMetrics;
use crate::namespace::Namespace;
use crate::route::namespace_required;
use crate::vm::{self, Cache, Call, VmManager};
use crate::wire::{self, Malformed};

/// The most that one VM may list.
const MOST_LISTED_BYTES: usize = 32 << 20;
const MOST_LISTED_NAMES: usize = 100_000;

/// In one pass, a VM's Removes may together take this many times the limit of one.
const REMOVAL_BUDGET: u32 = 10;

/// What the current pass knows of one VM.
#[derive(Default)]
pub(crate) struct GcState {
    /// What the VM listed and has not removed since.
    names: HashSet<String>,
    spent_removing: Duration,
    /// Whether it has used up its time, and is skipped until the next List.
    is_out_of_time: bool,
}

#[derive(Default)]
struct Listing {
    messages: Vec<Bytes>,
    names: HashSet<String>,
}

pub(crate) struct Collector<'a> {
    pub(crate) cache: &'a Cache,
    pub(crate) metrics: &'a DaemonMetrics,
    /// For one call to one VM.
    pub(crate) limit: Duration,
}

impl Collector<'_> {
    /// Asks every cached VM, and leaves out those that fail.
    pub(crate) async fn list(&self, call: &Call) -> Vec<Bytes> {
        let vms = self.cache.entries();
        let listings = join_all(vms.iter().map(async |vm| {
            *vm.gc_state() = GcState::default();
            let listing = self.ask(vm, call, read_listing).await;
            listing.inspect_err(|status| self.report_failure(vm, call, status)).unwrap_or_default()
        }))
        .await;
        let merged = merge(vms.iter().map(Handle::key).zip(&listings).collect());
        vms.iter().zip(listings).for_each(|(vm, listing)| vm.gc_state().names = listing.names);
        merged
    }

    /// The VMs that listed `name`.
    pub(crate) fn vms_that_listed(&self, name: &str) -> Vec<Handle<VmManager>> {
        self.cache.entries().into_iter().filter(|vm| vm.gc_state().names.contains(name)).collect()
    }

    pub(crate) fn only_vm_that_listed(&self, name: &str) -> Result<Handle<VmManager>, Status> {
        <[_; 1]>::try_from(self.vms_that_listed(name)).map(|[vm]| vm).map_err(|vms| {
            namespace_required(format_args!(
                "its key does not start with NAMESPACE/ and was listed by {} VMs: {name:?}",
                vms.len()
            ))
        })
    }

    /// Removes `name` from `vms`, which listed it.
    pub(crate) async fn remove(
        &self,
        call: &Call,
        name: &str,
        mut vms: Vec<Handle<VmManager>>,
    ) -> Result<(), Status> {
        // Otherwise a guest could keep another VM's snapshot from being removed, by listing its name.
        let owner =
            Namespace::of_key(name).filter(|owner| vms.iter().all(|vm| Handle::key(vm) != owner));
        vms.extend(owner.and_then(|owner| self.cache.peek(&owner)));

        let outcomes = join_all(vms.iter().map(async |vm| {
            let start = Instant::now();
            let outcome = self.ask(vm, call, Reply::only).await;
            let mut state = vm.gc_state();
            state.spent_removing += start.elapsed();
            state.is_out_of_time |= state.spent_removing >= self.limit * REMOVAL_BUDGET;
            match outcome {
                Err(status) if status.code == Code::FAILED_PRECONDITION => Err(status),
                // containerd skips a name after this one code, and ends the pass after any other.
                Err(status) if status.code != Code::NOT_FOUND => {
                    self.report_failure(vm, call, &status);
                    let message = format_args!(
                        "the VM of namespace {} keeps it until the next collection: {status}",
                        Handle::key(vm)
                    );
                    Err(Status::new(Code::FAILED_PRECONDITION, message))
                }
                _ => {
                    state.names.remove(name);
                    Ok(())
                }
            }
        }));
        outcomes.await.into_iter().collect()
    }

    pub(crate) async fn cleanup(&self, call: &Call) {
        join_all(self.cache.entries().iter().map(async |vm| {
            match self.ask(vm, call, Reply::only).await {
                Err(status) if status.code != Code::UNIMPLEMENTED => {
                    self.report_failure(vm, call, &status)
                }
                _ => {}
            }
        }))
        .await;
    }

    async fn ask<T, F>(
        &self,
        vm: &Handle<VmManager>,
        call: &Call,
        read: fn(Reply) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        if vm.gc_state().is_out_of_time {
            return Err(Status::new(
                Code::FAILED_PRECONDITION,
                "the VM has used up its time in this collection",
            ));
        }
        let answer = async {
            let reply = vm::send(self.cache, vm, call).await?;
            vm::while_healthy(self.cache, vm, pin!(read(reply))).await
        };
        timeout(self.limit, answer).await.unwrap_or_else(|_| {
            vm.gc_state().is_out_of_time = true;
            let message =
                format_args!("no answer within {:?} (snapshotter.gc.timeout)", self.limit);
            Err(Status::new(Code::DEADLINE_EXCEEDED, message))
        })
    }

    fn report_failure(&self, vm: &Handle<VmManager>, call: &Call, status: &Status) {
        warn!(namespace = %Handle::key(vm), method = %call.method.name(), "left out of garbage collection: {status}");
        self.metrics.count_gc_failure(call.method);
    }
}

/// Reads a whole reply first, so that a VM that fails half way adds nothing.
async fn read_listing(mut reply: Reply) -> Result<Listing, Status> {
    let (mut listing, mut bytes) = (Listing::default(), 0);
    while let Some(message) = reply.next().await? {
        // One info that containerd cannot decode would fail its List for every VM.
        let valid = wire::for_each(&message, INFOS, |info| {
            listing.names.insert(messages::name_of_valid_info(info)?);
            if listing.names.len() > MOST_LISTED_NAMES { Err(Malformed) } else { Ok(()) }
        });
        bytes += size_of::<Bytes>() + message.len();
        if bytes > MOST_LISTED_BYTES || listing.names.len() > MOST_LISTED_NAMES {
            return Err(Status::new(
                Code::RESOURCE_EXHAUSTED,
                "its list is over the limit of 100,000 snapshots or 32 MiB",
            ));
        }
        valid.map_err(|error| {
            Status::new(Code::INTERNAL, format_args!("cannot read its list: {error}"))
        })?;
        listing.messages.push(message);
    }
    Ok(listing)
}

/// Gives each name once, as its own VM listed it if that one did.
///
/// containerd builds one tree of all the names. It would remove a repeated name twice, and a name
/// with two parents could make a cycle.
fn merge(listings: Vec<(&Namespace, &Listing)>) -> Vec<Bytes> {
    let is_own = |namespace: &Namespace, name: &str| {
        name.split_once('/').is_some_and(|(prefix, _)| prefix == namespace.as_str())
    };
    let owned: HashSet<&str> = listings
        .iter()
        .flat_map(|(namespace, listing)| {
            listing.names.iter().map(String::as_str).filter(|name| is_own(namespace, name))
        })
        .collect();
    let (mut given, mut merged) = (HashSet::new(), Vec::new());
    for (namespace, listing) in &listings {
        for message in &listing.messages {
            let keep = |info| {
                wire::text(info, NAME).is_ok_and(|name| {
                    (is_own(namespace, name) || !owned.contains(name)) && given.insert(name)
                })
            };
            let mut kept = Vec::new();
            if wire::retain(message, INFOS, keep, &mut kept).is_ok() && !kept.is_empty() {
                merged.push(kept.into());
            }
        }
    }
    merged
}
