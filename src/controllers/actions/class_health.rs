//! Records the outcome of a launch against its node class.

use jiff::Timestamp;

use crate::api::NodeClaim;
use crate::controllers::state::class_backoff::FailureCause;
use crate::controllers::{Context, Kind};

#[derive(Clone, Copy, PartialEq)]
pub enum FailureAction {
    Report,
    /// Also suspend the class's launches, with exponential backoff.
    BackOff,
}

/// Reports `cause` on `claim` and its class. The class is unaffected if one of its nodes has initialized since `claim`
/// was created.
pub async fn record_failure(ctx: &Context, claim: &NodeClaim, cause: &FailureCause, action: FailureAction) {
    ctx.events.publish_warning(claim, cause.reason, &cause.message);
    let (mut state, now) = (ctx.lock_state().await, Timestamp::now());
    let Some(class) = state.get_class(&claim.spec.node_class_ref).cloned() else { return };
    let created = claim.metadata.creation_timestamp.as_ref().map(|created| created.0);
    let initial_backoff = (action == FailureAction::BackOff).then_some(ctx.timings.back_off);
    if state.class_backoffs.record_failure(&class, cause, created, initial_backoff, now) {
        state.trigger_reconcile(Kind::from_class_kind(class.kind), &class.name);
    }
}

/// Clears the failures that the class of `claim` had before its node initialized at `initialized_at`.
pub async fn record_success(ctx: &Context, claim: &NodeClaim, initialized_at: Timestamp) {
    let mut state = ctx.lock_state().await;
    let Some(class) = state.get_class(&claim.spec.node_class_ref).cloned() else { return };
    if state.class_backoffs.record_success(&class, initialized_at, Timestamp::now()) {
        state.trigger_reconcile(Kind::from_class_kind(class.kind), &class.name);
    }
}
