//! Answers one call: routes it, forwards it and edits the reply.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use perkey::cache::Handle;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use crate::collection::Collector;
use crate::grpc::{Code, Status};
use crate::guest::Reply;
use crate::locks::HeldLock;
use crate::messages::Method;
use crate::metrics::DaemonMetrics;
use crate::mounts::{self, Refusal};
use crate::namespace::Namespace;
use crate::route::{self, Route};
use crate::vm::{self, Cache, Call, VmManager};

pub(crate) struct Service {
    pub(crate) cache: Cache,
    pub(crate) metrics: DaemonMetrics,
    pub(crate) call_timeout: Duration,
    pub(crate) gc_timeout: Duration,
}

/// The messages of a reply.
pub(crate) enum Answer {
    Whole(std::vec::IntoIter<Bytes>),
    /// Read from the guest no faster than the caller takes it.
    Relayed {
        reply: Box<Reply>,
        vm: Handle<VmManager>,
        /// Absent if containerd holds no lock meanwhile.
        limit: Option<Instant>,
    },
}

impl Answer {
    fn one(message: Bytes) -> Self {
        Self::Whole(vec![message].into_iter())
    }

    pub(crate) async fn next(&mut self, service: &Service) -> Result<Option<Bytes>, Status> {
        match self {
            Self::Whole(messages) => Ok(messages.next()),
            Self::Relayed { reply, vm, limit } => {
                let next = pin!(reply.next());
                let next = pin!(vm::while_healthy(&service.cache, vm, next));
                service.within(*limit, Handle::key(vm), next).await
            }
        }
    }
}

impl Service {
    pub(crate) async fn answer(
        &self,
        namespace: Option<&[u8]>,
        call: &Call,
    ) -> Result<Answer, Status> {
        let collector =
            Collector { cache: &self.cache, metrics: &self.metrics, limit: self.gc_timeout };
        let namespace = match route::route(call.method, namespace, &call.request)? {
            Route::To(namespace) => namespace,
            Route::ToVmThatListed(name) => {
                Handle::key(&collector.only_vm_that_listed(name)?).clone()
            }
            Route::ListAll => return Ok(Answer::Whole(collector.list(call).await.into_iter())),
            Route::CleanupAll => {
                collector.cleanup(call).await;
                return Ok(Answer::one(Bytes::new()));
            }
            Route::Remove(name) => match collector.vms_that_listed(name) {
                vms if vms.is_empty() => route::by_prefix(name)?,
                vms => {
                    return collector
                        .remove(call, name, vms)
                        .await
                        .map(|()| Answer::one(Bytes::new()));
                }
            },
        };
        self.forward(&namespace, call).await
    }

    async fn forward(&self, namespace: &Namespace, call: &Call) -> Result<Answer, Status> {
        let (manager, held) = (self.cache.manager(), HeldLock::during(call.method, &call.request)?);
        let refused =
            || vm::unavailable(namespace, "it has just left a Commit or Update unanswered");
        let mut attempt = match held {
            HeldLock::Database => Some(manager.breaker.attempt(namespace).ok_or_else(refused)?),
            _ => None,
        };
        let limit = held.is_limited().then(|| Instant::now() + manager.lock_timeout);
        let exchange = pin!(self.exchange(namespace, call, held, limit));
        let answer = self.within(limit, namespace, exchange).await;
        if let Some(attempt) = &mut attempt {
            attempt.answered = !answer.as_ref().is_err_and(|status| {
                [Code::UNAVAILABLE, Code::DEADLINE_EXCEEDED].contains(&status.code)
            });
        }
        answer
    }

    async fn exchange(
        &self,
        namespace: &Namespace,
        call: &Call,
        held: HeldLock,
        limit: Option<Instant>,
    ) -> Result<Answer, Status> {
        let (reply, vm) = vm::send_to(&self.cache, namespace, call).await?;
        if call.method == Method::List {
            return Ok(Answer::Relayed { reply: Box::new(reply), vm, limit });
        }
        let message = vm::while_healthy(&self.cache, &vm, pin!(reply.only())).await?;
        if !call.method.returns_mounts() {
            return Ok(Answer::one(message));
        }
        match mounts::confine(&message, held == HeldLock::SnapshotterForPull).await {
            Ok(confined) => Ok(Answer::one(confined.into())),
            Err(refusal) => {
                warn!(%namespace, method = %call.method.name(), "refusing the guest's reply: {refusal}");
                let code = match refusal {
                    Refusal::Malformed(_) => Code::INTERNAL,
                    _ => Code::FAILED_PRECONDITION,
                };
                let message = format_args!(
                    "refusing the reply of the guest of namespace {namespace}: {refusal}"
                );
                Err(Status::new(code, message))
            }
        }
    }

    async fn within<T>(
        &self,
        limit: Option<Instant>,
        namespace: &Namespace,
        work: impl Future<Output = Result<T, Status>> + Unpin,
    ) -> Result<T, Status> {
        let Some(limit) = limit else { return work.await };
        timeout_at(limit, work).await.unwrap_or_else(|_| {
            let why = format!(
                "did not answer within {:?} (snapshotter.lock_timeout), and containerd holds up other namespaces meanwhile",
                self.cache.manager().lock_timeout
            );
            warn!(%namespace, "ending a call: the VM {why}");
            let message = format_args!("the VM of namespace {namespace} {why}");
            Err(Status::new(Code::DEADLINE_EXCEEDED, message))
        })
    }
}
