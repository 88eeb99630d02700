//! Batches the requests that arrive during one call into the next call.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::oneshot;

use super::{Error, lock_mutex};

/// EC2 accepts at most 200 filter values per call.
const MAX_BATCH_SIZE: usize = 190;

pub(super) type Responses<T> = HashMap<String, Result<T, Error>>;

type PendingRequest<T> = (String, oneshot::Sender<Result<T, Error>>);

pub(super) struct Batcher<T> {
    pending: Mutex<Vec<PendingRequest<T>>>,
    call_lock: tokio::sync::Mutex<()>,
}

impl<T> Default for Batcher<T> {
    fn default() -> Self {
        Self { pending: Mutex::default(), call_lock: Default::default() }
    }
}

impl<T: Clone> Batcher<T> {
    /// The task that acquires `call_lock` invokes `call` for the pending requests. `call` must return a result for each
    /// id.
    pub async fn submit_request<F>(
        &self,
        action: &'static str,
        id: &str,
        call: impl Fn(Vec<String>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<Responses<T>, Error>>,
    {
        let (sender, mut response) = oneshot::channel();
        lock_mutex(&self.pending).push((id.into(), sender));
        loop {
            let _guard = tokio::select! {
                biased;
                response = &mut response => return response.unwrap_or(Err(Error::incomplete(action))),
                call_lock = self.call_lock.lock() => call_lock,
            };
            let batch = self.take_batch();
            let mut ids: Vec<_> = batch.iter().map(|(id, _)| id.clone()).collect();
            ids.sort();
            ids.dedup();
            if ids.is_empty() {
                continue;
            }
            let responses = call(ids).await;
            for (id, sender) in batch {
                let response =
                    responses.as_ref().map_or_else(|error| Some(Err(error.clone())), |all| all.get(&id).cloned());
                drop(sender.send(response.unwrap_or(Err(Error::incomplete(action)))));
            }
        }
    }

    fn take_batch(&self) -> Vec<PendingRequest<T>> {
        let mut pending = lock_mutex(&self.pending);
        let count = pending.len().min(MAX_BATCH_SIZE);
        pending.drain(..count).collect()
    }
}
