//! Reports in each NodeOverlay's status whether it is applied. The state applies overlays as they arrive.

use std::sync::Arc;

use jiff::Timestamp;

use crate::api::HasConditions;
use crate::api::conditions::{ConditionStatus, VALIDATION_SUCCEEDED};
use crate::catalog::OverlayError;
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, run_controller};

pub async fn run(ctx: Arc<Context>) {
    // A change to one can start or end a conflict with any other.
    let map_to_keys = |state: &State, change: &Change| match change.kind {
        Kind::Overlay => state.overlays.keys().cloned().collect(),
        _ => Vec::new(),
    };
    run_controller(ctx, "overlay_status", map_to_keys, reconcile_overlay).await;
}

async fn reconcile_overlay(ctx: Arc<Context>, name: String) -> anyhow::Result<RequeueAfter> {
    let state = ctx.lock_state().await;
    let Some(overlay) = state.overlays.get(&name).cloned() else { return Ok(None) };
    let (status, reason, message) = match state.snapshot.overlays().rejected.get(&name) {
        None => (ConditionStatus::True, VALIDATION_SUCCEEDED, String::new()),
        Some(rejection @ OverlayError::Conflict(_)) => (ConditionStatus::False, "Conflict", rejection.to_string()),
        Some(rejection @ OverlayError::Invalid(_)) => {
            (ConditionStatus::False, "RuntimeValidation", rejection.to_string())
        }
    };
    drop(state);
    ctx.update_status(&*overlay, |overlay| {
        overlay.set_condition(VALIDATION_SUCCEEDED, status, reason, &message, Timestamp::now());
    })
    .await?;
    Ok(None)
}
