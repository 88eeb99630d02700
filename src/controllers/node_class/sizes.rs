//! Discovers the actual allocatable resources of each instance type under each class, and persists them in a ConfigMap
//! so that they outlive both the nodes and this process.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::api::conditions::DRIFTED;
use crate::api::{ClassKind, HasConditions, NodeClassRef, Quantities, Resources, labels};
use crate::catalog::NodeClass;
use crate::controllers::state::changes;
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, run_controller};

const CONFIG_MAP: &str = "dovetail-node-sizes";
/// The work queue key for a change to a class. No claim has this name.
const CLASS_CHANGE_KEY: &str = "";

/// By class name, which is also the key in the ConfigMap.
type SizesByClass = BTreeMap<String, ClassSizes>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ClassSizes {
    /// The class's drift hash. An edit that changes it can change the sizes too.
    class_hash: Option<String>,
    /// The least that was seen, by instance type.
    allocatable: BTreeMap<String, Quantities>,
}

#[derive(Default)]
pub struct AllocatableCache {
    known: SizesByClass,
    /// The last known content of the ConfigMap; `None` until this replica has saved as the leader.
    stored: Option<SizesByClass>,
}

impl AllocatableCache {
    /// Reads the ConfigMap into the snapshot. The first plan must come after this.
    pub async fn load_config_map(&mut self, ctx: &Context) -> anyhow::Result<Option<ConfigMap>> {
        let stored = ctx.get_uncached(&ctx.build_config_map(CONFIG_MAP)).await?;
        let mut state = ctx.lock_state().await;
        for (class, text) in stored.iter().flat_map(|map| map.data.iter().flatten()) {
            let sizes: ClassSizes = serde_json::from_str(text).unwrap_or_default();
            if find_current_hash(&state, class) == Some(sizes.class_hash.as_ref()) {
                for (instance_type, allocatable) in &sizes.allocatable {
                    self.record_minimum(class, sizes.class_hash.as_ref(), instance_type, allocatable);
                }
            }
        }
        self.apply_to_snapshot(&mut state);
        Ok(stored)
    }

    /// Returns whether the recorded minimum changed.
    fn record_minimum(
        &mut self,
        class: &str,
        hash: Option<&String>,
        instance_type: &str,
        reported: &Quantities,
    ) -> bool {
        let reported = Resources::from_quantities(Some(reported));
        let Resources { cpu, memory, pods, storage, .. } = reported;
        if cpu.min(memory).min(pods) <= 0 {
            return false;
        }
        let sizes = self.known.entry(class.into()).or_default();
        if sizes.class_hash.as_ref() != hash {
            *sizes = ClassSizes { class_hash: hash.cloned(), ..ClassSizes::default() };
        }
        let mut minimum = Resources::new(cpu, memory, pods, storage);
        let old = sizes.allocatable.get(instance_type).map(|quantities| Resources::from_quantities(Some(quantities)));
        old.iter().for_each(|old| minimum.lower_to(old));
        // A node advertises branch interfaces only once it has a trunk interface, so 0 means unknown.
        let branch_limits = old.iter().chain([&reported]).map(|resources| resources.get(NodeClass::POD_ENI));
        minimum.set(NodeClass::POD_ENI, branch_limits.filter(|limit| *limit > 0).min().unwrap_or(0));
        sizes.allocatable.insert(instance_type.into(), minimum.to_quantities()) != Some(minimum.to_quantities())
    }

    /// Records the allocatable resources of a claim's node, if it was launched from the current version of its class.
    fn observe_claim(&mut self, state: &State, claim: &str) -> Option<bool> {
        let claim = state.claims.get(claim).filter(|claim| !claim.is_true(DRIFTED))?;
        let class = state.get_class(&claim.spec.node_class_ref)?;
        let hash = Some(get_class_hash(class))
            .filter(|hash| hash.map(String::as_str) == claim.get_annotation(labels::NODE_CLASS_HASH))?;
        let allocatable = state.get_claim_node(claim)?.status.as_ref()?.allocatable.as_ref()?;
        Some(self.record_minimum(&class.name, hash, claim.get_label(labels::INSTANCE_TYPE)?, allocatable))
    }

    fn apply_to_snapshot(&mut self, state: &mut State) {
        self.known.retain(|class, sizes| find_current_hash(state, class) == Some(sizes.class_hash.as_ref()));
        let by_type = |sizes: &ClassSizes| {
            sizes
                .allocatable
                .iter()
                .map(|(name, allocatable)| (name.clone(), Resources::from_quantities(Some(allocatable))))
                .collect()
        };
        state.snapshot.set_discovered_allocatable(
            self.known.iter().map(|(class, sizes)| (class.clone(), by_type(sizes))).collect(),
        );
    }

    /// Reads first, since an earlier leader may have discovered more.
    async fn save_config_map(&mut self, ctx: &Context) -> anyhow::Result<()> {
        let stored = self.load_config_map(ctx).await?;
        let entries = self.known.iter().map(|(class, sizes)| Ok((class.clone(), serde_json::to_string(sizes)?)));
        let data = Some(entries.collect::<serde_json::Result<BTreeMap<_, _>>>()?).filter(|data| !data.is_empty());
        match stored {
            Some(map) => drop(ctx.update_object(&map, |map| map.data.clone_from(&data)).await?),
            None if data.is_some() => {
                drop(ctx.create_object(&ConfigMap { data, ..ctx.build_config_map(CONFIG_MAP) }).await?)
            }
            None => {}
        }
        self.stored = Some(self.known.clone());
        Ok(())
    }
}

pub async fn run(ctx: Arc<Context>, sizes: AllocatableCache) {
    let map_to_keys = |state: &State, change: &Change| match change.kind {
        Kind::Class | Kind::AutoClass => vec![CLASS_CHANGE_KEY.into()],
        _ => changes::map_to_claim(state, change),
    };
    let sizes = Arc::new(Mutex::new(sizes));
    run_controller(ctx, "sizes", map_to_keys, move |ctx, key| reconcile_sizes(ctx, key, sizes.clone())).await;
}

async fn reconcile_sizes(
    ctx: Arc<Context>,
    key: String,
    sizes: Arc<Mutex<AllocatableCache>>,
) -> anyhow::Result<RequeueAfter> {
    {
        let mut sizes = sizes.lock().await;
        let mut state = ctx.lock_state().await;
        if key == CLASS_CHANGE_KEY || sizes.observe_claim(&state, &key) == Some(true) {
            sizes.apply_to_snapshot(&mut state);
        }
    }
    // Reacquiring the lock lets the other nodes of a burst be recorded first, and saved together.
    let mut sizes = sizes.lock().await;
    if sizes.stored.as_ref() != Some(&sizes.known) {
        sizes.save_config_map(&ctx).await?;
    }
    Ok(None)
}

/// The hash of the class of that name, if there is such a class.
fn find_current_hash<'a>(state: &'a State, class: &str) -> Option<Option<&'a String>> {
    ClassKind::ALL
        .into_iter()
        .find_map(|kind| state.get_class(&NodeClassRef::new(kind, class)))
        .map(|class| get_class_hash(class))
}

fn get_class_hash(class: &NodeClass) -> Option<&String> {
    class.metadata.annotations.as_ref()?.get(labels::NODE_CLASS_HASH)
}
