//! Node groups named on the command line, read from AWS with the user's credentials.

use crate::catalog::NodeGroup;
use crate::cluster::{NodeGroupInstance, Snapshot, format_group_source};

#[cfg(feature = "controller")]
pub fn read_node_groups(names: &[String]) -> anyhow::Result<Vec<NodeGroup>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    super::live::block_on(async {
        let (account, mut groups) =
            (crate::aws::Account::from_env(None, std::sync::Arc::new(|| false)).await?, Vec::new());
        for name in names {
            let found = account.find_node_groups(name, &Default::default()).await?;
            match &found[..] {
                [NodeGroup { scale_up_error: Some(reason), .. }] => {
                    anyhow::bail!("the node group {name} cannot be used: {reason}")
                }
                [_] => groups.extend(found),
                [] => anyhow::bail!("{} has no Auto Scaling group or managed node group called {name}", account.region),
                _ => {
                    let names = Vec::from_iter(found.iter().map(|group| group.name.as_str())).join(" or ");
                    anyhow::bail!(
                        "several clusters have a node group called {name}; name its Auto Scaling group, {names}"
                    )
                }
            }
        }
        Ok(groups)
    })
}

#[cfg(not(feature = "controller"))]
pub fn read_node_groups(names: &[String]) -> anyhow::Result<Vec<NodeGroup>> {
    anyhow::ensure!(names.is_empty(), "this build has no AWS client, and reads no node groups");
    Ok(Vec::new())
}

/// Adds `group` to `snapshot`. Its instances count only once they have a Node.
pub fn add_node_group(snapshot: &mut Snapshot, group: NodeGroup) {
    let source = format_group_source(&group.name);
    let instances = group.instances.iter().map(|instance| NodeGroupInstance {
        name: instance.id.as_str().into(),
        source: source.clone(),
        provider_id: Some(instance.to_provider_id()),
        is_terminating: instance.is_terminating,
        prediction: None,
    });
    snapshot.set_group_instances(&source, instances.collect());
    snapshot.set_node_group(source, Some(group));
}
