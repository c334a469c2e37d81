//! Answers one call: routes it, forwards it and edits the reply.

use std::time::Duration;

use bytes::Bytes;
use perkey::cache::Handle;

use crate::collection::Collector;
use crate::grpc::{Code, Status};
use crate::guest::Reply;
use crate::messages::{self, Method};
use crate::metrics::Own;
use crate::route::{self, Route};
use crate::vm::{self, Cache, Call, Vms};

pub(crate) struct Service {
    pub(crate) cache: Cache,
    pub(crate) metrics: Own,
    pub(crate) call_timeout: Duration,
    pub(crate) gc_timeout: Duration,
}

/// The messages of a reply.
pub(crate) enum Answer {
    Whole(std::vec::IntoIter<Bytes>),
    /// Read from the guest no faster than the caller takes it.
    Relayed {
        reply: Box<Reply>,
        _vm: Handle<Vms>,
    },
}

impl Answer {
    fn one(message: Bytes) -> Self {
        Self::Whole(vec![message].into_iter())
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        match self {
            Self::Whole(messages) => Ok(messages.next()),
            Self::Relayed { reply, .. } => reply.next().await,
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
            Route::ToLister(name) => Handle::key(&collector.only_lister(name)?).clone(),
            Route::ListAll => return Ok(Answer::Whole(collector.list(call).await.into_iter())),
            Route::CleanupAll => {
                collector.cleanup(call).await;
                return Ok(Answer::one(Bytes::new()));
            }
            Route::Remove(name) => match collector.listers(name) {
                listers if listers.is_empty() => route::by_prefix(name)?,
                listers => {
                    return collector
                        .remove(call, name, listers)
                        .await
                        .map(|()| Answer::one(Bytes::new()));
                }
            },
        };

        let (reply, _vm) = vm::send_to(&self.cache, &namespace, call).await?;
        if call.method == Method::List {
            return Ok(Answer::Relayed { reply: Box::new(reply), _vm });
        }
        let message = reply.only().await?;
        if !call.method.returns_mounts() {
            return Ok(Answer::one(message));
        }
        let edited = messages::with_mounts_in_guest(&message).map_err(|error| {
            Status::new(Code::INTERNAL, format_args!("cannot read the guest's reply: {error}"))
        })?;
        Ok(Answer::one(edited.into()))
    }
}
