//! A NodePool's budgets: how many more of its nodes may be disrupted at this moment.

use std::collections::BTreeMap;

use croner::parser::{CronParser, Seconds};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::TimerPolicy;
use crate::api::conditions::{DISRUPTION_REASON, INSTANCE_TERMINATING};
use crate::api::node_pool::{Budget, DisruptionReason};
use crate::api::{HasConditions, NodePool};
use crate::catalog::NodeGroup;
use crate::cluster::{Name, Snapshot, StateNode};

/// How many more nodes each pool or node group may disrupt.
pub type AllowedDisruptions = BTreeMap<Name, usize>;

/// The budget of one pool and its usage, for one disruption reason.
#[derive(Clone, Debug, PartialEq)]
pub struct BudgetUsage {
    pub limit: BudgetLimit,
    /// The pool's nodes that are not ready or are being removed, for any reason.
    pub used: usize,
}

/// The most restrictive active budget.
#[derive(Clone, Debug, PartialEq)]
pub enum BudgetLimit {
    None,
    /// `until` is the end of its window, if it has a schedule.
    Nodes {
        max_nodes: usize,
        until: Option<Timestamp>,
    },
    /// A budget that cannot be read blocks its whole pool.
    Unreadable {
        field: &'static str,
        text: String,
    },
}

impl BudgetUsage {
    pub fn get_max_nodes(&self) -> usize {
        match self.limit {
            BudgetLimit::None => usize::MAX,
            BudgetLimit::Nodes { max_nodes: most, .. } => most,
            BudgetLimit::Unreadable { .. } => 0,
        }
    }

    pub fn get_remaining(&self) -> usize {
        self.get_max_nodes().saturating_sub(self.used)
    }
}

/// Keyed by source. With `TimerPolicy::Ignore`, a pool is limited only by budgets that never allow a disruption.
pub fn compute_budget_usages(
    snapshot: &Snapshot,
    reason: DisruptionReason,
    timer_policy: TimerPolicy,
    now: Timestamp,
) -> BTreeMap<Name, BudgetUsage> {
    let mut counts = BTreeMap::<&str, (usize, usize)>::new();
    for node in snapshot.nodes().filter(|node| node.initialized) {
        let Some((pool, claim)) = node.get_pool_name().zip(node.claim.as_ref()) else { continue };
        if !claim.is_true(INSTANCE_TERMINATING) {
            let (node_count, used) = counts.entry(pool).or_default();
            *node_count += 1;
            *used += usize::from(
                !node.is_ready() || snapshot.is_marked_for_deletion(node) || claim.is_true(DISRUPTION_REASON),
            );
        }
    }
    let compute_pool_usage = |(name, pool): (&Name, &std::sync::Arc<NodePool>)| {
        let (node_count, used) = counts.get(&**name).copied().unwrap_or_default();
        let limit = find_active_limit(pool, reason, node_count, now).unwrap_or_else(|unreadable| unreadable);
        let usage = match (timer_policy, &limit) {
            (TimerPolicy::Respect, _)
            | (_, BudgetLimit::Unreadable { .. } | BudgetLimit::Nodes { max_nodes: 0, until: None }) => {
                BudgetUsage { limit, used }
            }
            (TimerPolicy::Ignore, _) => BudgetUsage { limit: BudgetLimit::None, used: 0 },
        };
        (name.clone(), usage)
    };
    let compute_group_usage = |(source, group): (&Name, &std::sync::Arc<NodeGroup>)| {
        let is_counted = |node: &&StateNode| {
            snapshot.is_marked_for_deletion(node)
                && node.group_instance.as_ref().is_some_and(|member| !member.is_terminating)
        };
        // A node group that is emptied into pools is limited by the most restrictive of their budgets.
        let budgets = snapshot
            .pools()
            .values()
            .filter(|_| reason == DisruptionReason::Drifted && timer_policy == TimerPolicy::Respect);
        let budgets = budgets.map(|pool| {
            find_active_limit(pool, reason, group.count_live_instances() as usize, now)
                .unwrap_or_else(|unreadable| unreadable)
        });
        let used = snapshot.list_group_nodes(source).filter(is_counted).count();
        let usages = budgets
            .chain([BudgetLimit::Nodes { max_nodes: group.count_removable_instances(), until: None }])
            .map(|limit| BudgetUsage { limit, used });
        Some((source.clone(), usages.min_by_key(BudgetUsage::get_max_nodes)?))
    };
    snapshot
        .pools()
        .iter()
        .map(compute_pool_usage)
        .chain(snapshot.node_groups().iter().filter_map(compute_group_usage))
        .collect()
}

fn find_active_limit(
    pool: &NodePool,
    reason: DisruptionReason,
    node_count: usize,
    now: Timestamp,
) -> Result<BudgetLimit, BudgetLimit> {
    let mut active = Vec::new();
    for budget in &pool.spec.disruption.budgets {
        let max_nodes = parse_budget_nodes(&budget.nodes, node_count)
            .ok_or_else(|| build_unreadable_limit("nodes", &budget.nodes))?;
        let until = budget.schedule.as_ref().map(|schedule| compute_window_end(schedule, budget, now)).transpose()?;
        if covers_reason(budget, reason) && until.is_none_or(|until| until > now) {
            active.push((max_nodes, until));
        }
    }
    let tightest = active.into_iter().min_by_key(|&(max_nodes, until)| (max_nodes, until.map(std::cmp::Reverse)));
    Ok(tightest.map_or(BudgetLimit::None, |(max_nodes, until)| BudgetLimit::Nodes { max_nodes, until }))
}

/// The reason that blocks all of `pool`, if one of its budgets cannot be parsed.
pub fn find_unreadable_budget(pool: &NodePool, now: Timestamp) -> Option<super::UnremovableReason> {
    let reason = DisruptionReason::Empty;
    find_active_limit(pool, reason, 0, now)
        .err()
        .map(|limit| super::UnremovableReason::Budget { reason, usage: BudgetUsage { limit, used: 0 } })
}

fn covers_reason(budget: &Budget, reason: DisruptionReason) -> bool {
    budget.reasons.as_ref().is_none_or(|reasons| reasons.contains(&reason))
}

/// The longest that one window of a pool's budgets lasts.
pub(super) fn get_longest_window(pool: &NodePool, reason: DisruptionReason) -> SignedDuration {
    let budgets = pool.spec.disruption.budgets.iter().filter(|budget| covers_reason(budget, reason));
    budgets.filter_map(|budget| budget.duration.as_ref()?.get()).max().unwrap_or_default()
}

fn parse_budget_nodes(text: &str, node_count: usize) -> Option<usize> {
    match text.strip_suffix('%') {
        Some(percent) => Some((usize::from(percent.parse::<u8>().ok()?) * node_count).div_ceil(100)),
        None => text.parse().ok(),
    }
}

/// The end of the last window that has begun.
fn compute_window_end(schedule: &str, budget: &Budget, now: Timestamp) -> Result<Timestamp, BudgetLimit> {
    let parser = CronParser::builder().seconds(Seconds::Disallowed).sloppy_ranges(true).build();
    let cron = parser
        .parse(&schedule.replace("@midnight", "@daily"))
        .map_err(|_| build_unreadable_limit("schedule", schedule))?;
    let duration = budget.duration.as_ref().and_then(|duration| duration.get());
    let duration = duration.ok_or_else(|| build_unreadable_limit("schedule", schedule))?;
    let second = Timestamp::from_second(now.as_second()).unwrap_or(now);
    // A schedule such as the 30th of February never fires.
    let fired = cron.find_previous_occurrence(&second.to_zoned(TimeZone::UTC), true);
    Ok(fired.map_or(Timestamp::MIN, |fired| fired.timestamp() + duration))
}

fn build_unreadable_limit(field: &'static str, text: &str) -> BudgetLimit {
    BudgetLimit::Unreadable { field, text: text.into() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn compute_allowed_count(budgets: Value, node_count: usize, now: Timestamp) -> usize {
        let mut pool = NodePool::new("a", Default::default());
        pool.spec.disruption.budgets = serde_json::from_value(budgets).unwrap();
        let limit = find_active_limit(&pool, DisruptionReason::Drifted, node_count, now)
            .unwrap_or_else(|unreadable| unreadable);
        BudgetUsage { limit, used: 0 }.get_remaining()
    }

    #[test]
    fn a_scheduled_budget_blocks_exactly_its_window() {
        let budgets = json!([{"schedule": "0 20 * * sun-thu", "duration": "18h", "nodes": "0"}]);
        let sunday: Timestamp = "2027-01-03T00:00:00Z".parse().unwrap();
        for hour in 0..14 * 24 {
            let (day, time) = (hour / 24 % 7, hour % 24);
            let blocked = (day <= 4 && time >= 20) || ((1..=5).contains(&day) && time < 14);
            for within in [SignedDuration::ZERO, SignedDuration::from_millis(500), SignedDuration::new(3599, 999_999)] {
                let now = sunday + SignedDuration::from_hours(hour) + within;
                assert_eq!(compute_allowed_count(budgets.clone(), 10, now) == 0, blocked, "{now}");
            }
        }
    }

    #[test]
    fn the_smallest_budget_for_the_reason_applies_and_one_that_cannot_be_read_blocks_all() {
        let scheduled = |text: &str| json!({"nodes": "5", "schedule": text, "duration": "24h"});
        let mut for_another = scheduled("0 25 * * *");
        for_another["reasons"] = json!(["Empty"]);
        for (budgets, expected) in [
            (json!([]), usize::MAX),
            (json!([{"nodes": "10%"}]), 2),
            (json!([{"nodes": "50%"}, {"nodes": "3"}]), 3),
            (json!([{"nodes": "4"}, {"nodes": "0", "reasons": ["Empty"]}, {"nodes": "0", "reasons": []}]), 4),
            (json!([scheduled("@midnight")]), 5),
            (json!([scheduled("0/10 * ? * *")]), 5),
            (json!([scheduled("0 0 30 2 *")]), usize::MAX),
            (json!([scheduled("at noon every other day")]), 0),
            (json!([for_another]), 0),
        ] {
            assert_eq!(
                compute_allowed_count(budgets.clone(), 11, "2027-01-05T12:00:00Z".parse().unwrap()),
                expected,
                "{budgets}"
            );
        }
    }
}
