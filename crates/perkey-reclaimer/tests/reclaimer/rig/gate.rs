//! Stops a program at a chosen request, by leaving that request unanswered.

use std::sync::Mutex;

use axum::http::StatusCode;
use perkey_testing::wait_until;
use tokio::sync::oneshot;

type Choice = Box<dyn FnMut(&str) -> bool + Send>;
type Release = oneshot::Sender<Result<(), StatusCode>>;

/// Each request passes two points, such as `before PUT /api/…` and `after PUT /api/…`.
#[derive(Default)]
pub(crate) struct Gate {
    choice: Mutex<Option<Choice>>,
    held: Mutex<Option<(String, Release)>>,
}

impl Gate {
    /// Holds the first request to come to a point that `choice` accepts. One that is held now stays
    /// so for good.
    pub(crate) fn arm(&self, choice: impl FnMut(&str) -> bool + Send + 'static) {
        *self.held.lock().unwrap() = None;
        *self.choice.lock().unwrap() = Some(Box::new(choice));
    }

    pub(crate) fn arm_at(&self, prefix: &'static str) {
        self.arm(move |point| point.starts_with(prefix));
    }

    pub(crate) fn held_at(&self) -> Option<String> {
        self.held.lock().unwrap().as_ref().map(|(point, _)| point.clone())
    }

    pub(crate) fn await_request(&self) {
        wait_until("a request to come to the gate", || self.held_at().is_some());
    }

    pub(crate) fn release(&self) {
        self.held.lock().unwrap().take().unwrap().1.send(Ok(())).unwrap();
    }

    /// Answers the held request with an error, whether or not it has been carried out.
    pub(crate) fn fail(&self) {
        self.held.lock().unwrap().take().unwrap().1.send(Err(StatusCode::GATEWAY_TIMEOUT)).unwrap();
    }

    pub(super) async fn around<T>(
        &self,
        request: &str,
        handle: impl Future<Output = T>,
    ) -> Result<T, StatusCode> {
        self.pass(format!("before {request}")).await?;
        let reply = handle.await;
        self.pass(format!("after {request}")).await?;
        Ok(reply)
    }

    async fn pass(&self, point: String) -> Result<(), StatusCode> {
        if self.choice.lock().unwrap().take_if(|choice| choice(&point)).is_some() {
            let (release, released) = oneshot::channel();
            *self.held.lock().unwrap() = Some((point, release));
            let Ok(outcome) = released.await else { return std::future::pending().await };
            return outcome;
        }
        Ok(())
    }
}
