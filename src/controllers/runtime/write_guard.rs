//! The guard that every write to Kubernetes or AWS checks.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::controllers::Kind;

/// Denies writes initially, and always in shadow mode.
#[derive(Clone, Default)]
pub struct WriteGuard(Arc<watch::Sender<WriteConditions>>);

#[derive(Default)]
struct WriteConditions {
    lease_validity: LeaseValidity,
    is_crd_missing: bool,
    /// The kinds whose watch has failed, each with the time from which writes are denied.
    stale_from: HashMap<Kind, Instant>,
}

/// How long this process may act as the leader.
#[derive(Clone, Copy, Default)]
pub enum LeaseValidity {
    #[default]
    None,
    Until(Instant),
    Unlimited,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteDenied {
    #[error("this replica does not hold the lease")]
    NotLeader,
    #[error("a CRD is being deleted")]
    CrdMissing,
    #[error("the watch of a kind is stale")]
    StaleWatch,
}

impl WriteConditions {
    /// Reads the clock, so that a process that was frozen is stopped before its election loop has noticed.
    fn is_leader(&self) -> bool {
        match self.lease_validity {
            LeaseValidity::None => false,
            LeaseValidity::Until(deadline) => Instant::now() < deadline,
            LeaseValidity::Unlimited => true,
        }
    }

    fn has_stale_watch(&self) -> bool {
        self.stale_from.values().any(|stale_at| *stale_at <= Instant::now())
    }
}

impl WriteGuard {
    /// Call this just before a write, after any wait.
    pub fn check_allowed(&self) -> Result<(), WriteDenied> {
        match &*self.0.borrow() {
            conditions if !conditions.is_leader() => Err(WriteDenied::NotLeader),
            WriteConditions { is_crd_missing: true, .. } => Err(WriteDenied::CrdMissing),
            conditions if conditions.has_stale_watch() => Err(WriteDenied::StaleWatch),
            _ => Ok(()),
        }
    }

    pub fn is_leader(&self) -> bool {
        self.0.borrow().is_leader()
    }

    pub fn is_crd_missing(&self) -> bool {
        self.0.borrow().is_crd_missing
    }

    pub fn has_stale_watch(&self) -> bool {
        self.0.borrow().has_stale_watch()
    }

    /// Denies writes from `stale_at`, or from an earlier time given before, until [`Self::mark_current`].
    pub fn mark_stale(&self, kind: Kind, stale_at: Instant) {
        self.0.send_modify(|conditions| {
            conditions
                .stale_from
                .entry(kind)
                .and_modify(|earlier| *earlier = stale_at.min(*earlier))
                .or_insert(stale_at);
        });
    }

    pub fn mark_current(&self, kind: Kind) {
        self.0.send_if_modified(|conditions| conditions.stale_from.remove(&kind).is_some());
    }

    pub async fn wait_until_allowed(&self) {
        let mut changes = self.0.subscribe();
        while self.check_allowed().is_err() && changes.changed().await.is_ok() {}
    }

    pub fn set_lease_validity(&self, lease_validity: LeaseValidity) {
        self.0.send_modify(|conditions| conditions.lease_validity = lease_validity);
    }

    /// Returns whether the value changed.
    pub fn set_crd_missing(&self, is_missing: bool) -> bool {
        self.0
            .send_if_modified(|conditions| std::mem::replace(&mut conditions.is_crd_missing, is_missing) != is_missing)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn writes_are_denied_while_any_watch_is_stale_past_its_grace_period() {
        let (guard, later) = (WriteGuard::default(), Instant::now() + Duration::from_secs(3600));
        guard.set_lease_validity(LeaseValidity::Unlimited);
        guard.mark_stale(Kind::Node, later);
        assert_eq!(guard.check_allowed(), Ok(()));
        guard.mark_stale(Kind::Pod, Instant::now());
        guard.mark_stale(Kind::Pod, later);
        guard.mark_current(Kind::Node);
        assert_eq!(guard.check_allowed(), Err(WriteDenied::StaleWatch));
        guard.mark_current(Kind::Pod);
        assert_eq!(guard.check_allowed(), Ok(()));
    }

    #[test]
    fn writes_are_denied_from_the_lease_deadline() {
        let guard = WriteGuard::default();
        assert_eq!(guard.check_allowed(), Err(WriteDenied::NotLeader));
        guard.set_lease_validity(LeaseValidity::Until(Instant::now() + Duration::from_secs(3600)));
        assert_eq!(guard.check_allowed(), Ok(()));
        guard.set_lease_validity(LeaseValidity::Until(Instant::now()));
        assert_eq!(guard.check_allowed(), Err(WriteDenied::NotLeader));
    }
}
