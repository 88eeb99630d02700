//! `--shadow`: logs what Dovetail would do. The write guard denies every write, so nothing else happens.

use std::sync::Arc;

use tracing::{error, info, warn};

use super::doctor::{self, Check, Status};
use super::{Context, provisioning};
use crate::metrics;
use crate::planner::Plan;

/// The interval between checks of the account, as a multiple of the timing `refresh`.
const CHECK_INTERVAL_MULTIPLE: u32 = 15;

pub async fn run(ctx: Arc<Context>) {
    tokio::join!(report_plans(&ctx), report_checks(&ctx));
}

/// A plan alone would not show that the account cannot launch it.
async fn report_checks(ctx: &Context) {
    while ctx.settings.serves_pools() {
        let (checks, _) = doctor::check_account(&ctx.client, &ctx.aws, None).await;
        for Check { name, subject, finding } in &checks {
            let (status, fix) = (finding.status.as_str(), finding.fix.as_deref());
            match finding.status {
                Status::Failed => error!(check = name, subject, status, fix, "{}", finding.message),
                Status::Warning | Status::Unknown => warn!(check = name, subject, status, fix, "{}", finding.message),
                Status::Passed => {}
            }
        }
        for status in Status::ALL {
            let count = checks.iter().filter(|check| check.finding.status == status).count();
            metrics::ACCOUNT_CHECKS.set([status.as_str()], count as f64);
        }
        info!(check_count = checks.len(), "checked the account");
        tokio::time::sleep(ctx.timings.refresh * CHECK_INTERVAL_MULTIPLE).await;
    }
}

async fn report_plans(ctx: &Arc<Context>) {
    let mut last_logged = Plan::default();
    provisioning::for_each_batch(ctx, |_, plan| {
        if plan.launch != last_logged.launch {
            log_launches(plan);
        }
        if plan.unschedulable != last_logged.unschedulable {
            for entry in &plan.unschedulable {
                info!(pod = &*entry.pod, "would find no node: {}", entry.reason);
            }
        }
        last_logged = plan.clone();
    })
    .await;
}

fn log_launches(plan: &Plan) {
    for launch in &plan.launch {
        info!(
            pool = &*launch.node_pool,
            instance_type = launch.instance_type,
            zone = launch.zone,
            capacity_type = launch.capacity_type.as_str(),
            pods = launch.pods.len(),
            dollars_an_hour = launch.hourly_cost,
            "would launch a node"
        );
    }
}
