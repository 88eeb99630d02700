//! Change notifications from the state to the controllers.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use kube::ResourceExt;
use tokio::sync::Notify;

use crate::controllers::{Kind, State};

/// An object was stored or removed. The state already shows it.
pub struct Change<'a> {
    pub kind: Kind,
    /// `name`, or `namespace/name`.
    pub key: &'a str,
    /// The node that a pod or volume attachment is on, or was on before this change.
    pub node: Option<&'a str>,
    /// The claim that the object is, or whose Node it is or runs on; also if that Node has just been removed.
    pub claim: Option<&'a str>,
    /// The pool that the object is, or that owns `claim`; also if that claim has just been removed.
    pub pool: Option<&'a str>,
}

/// The keys that a controller has yet to reconcile. Many changes to one key are one entry.
#[derive(Default)]
pub struct DirtyKeys {
    keys: Mutex<HashSet<String>>,
    notify: Notify,
}

impl DirtyKeys {
    pub fn insert_keys(&self, keys: Vec<String>) {
        if !keys.is_empty() {
            self.keys.lock().unwrap_or_else(PoisonError::into_inner).extend(keys);
            self.notify.notify_one();
        }
    }

    /// Waits for keys, and takes them all. Cancel-safe.
    pub async fn take_keys(&self) -> HashSet<String> {
        loop {
            let keys = std::mem::take(&mut *self.keys.lock().unwrap_or_else(PoisonError::into_inner));
            if !keys.is_empty() {
                return keys;
            }
            self.notify.notified().await;
        }
    }
}

/// Returns a function that maps each change of an object of `kind` to its key.
pub fn build_kind_mapper(kind: Kind) -> impl Fn(&State, &Change) -> Vec<String> + Send + Sync + 'static {
    move |_, change| Vec::from_iter((change.kind == kind).then(|| change.key.to_owned()))
}

/// Maps a change of a claim or of its Node to the claim's name.
pub fn map_to_claim(_: &State, change: &Change) -> Vec<String> {
    Vec::from_iter(change.claim.filter(|_| matches!(change.kind, Kind::Claim | Kind::Node)).map(str::to_owned))
}

/// Maps a change of a claim or of anything on its Node to the claim's name, if the claim satisfies `predicate`.
pub fn map_to_claim_if(
    state: &State,
    change: &Change,
    predicate: impl Fn(&crate::api::NodeClaim) -> bool,
) -> Vec<String> {
    let claim = change.claim.and_then(|name| state.claims.get(name));
    Vec::from_iter(claim.filter(|claim| predicate(claim)).map(|claim| claim.name_any()))
}
