//! A running cluster, read with the user's own kubeconfig.

use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use futures::StreamExt;
use futures::stream::{BoxStream, SelectAll};
use kube::api::Api;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Client, Config, Resource};

use super::input::{ClusterArgs, CommonArgs};
use crate::controllers::{Kind, RawObject, get_object_key};
use crate::manifests::{self, Loader, ManifestOrigin};

/// The timeout for each event of the initial lists.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}

pub async fn connect_client(flags: &ClusterArgs) -> anyhow::Result<Client> {
    let options = KubeConfigOptions { context: flags.context.clone(), ..KubeConfigOptions::default() };
    let config = match (&flags.kubeconfig, &flags.context) {
        (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
        (None, Some(_)) => Config::from_kubeconfig(&options).await?,
        (None, None) => Config::infer().await.map_err(|cause| anyhow!("found no cluster to read: {cause}"))?,
    };
    Ok(Client::try_from(config)?)
}

/// Only lists and watches: nothing is ever written.
pub struct LiveCluster {
    pub loader: Loader,
    watches: SelectAll<BoxStream<'static, (Kind, watcher::Result<Event<RawObject>>)>>,
}

impl LiveCluster {
    /// Returns once every kind has been fully listed. A kind whose CRD is missing has no objects.
    pub async fn from_client(client: &Client, flags: &CommonArgs) -> anyhow::Result<Self> {
        let watch = |kind: Kind| {
            let events = watcher(Api::all_with(client.clone(), &kind.resource()), watcher::Config::default());
            let events = events.scan(false, |absent, event| {
                let was_absent = std::mem::replace(absent, is_absent(&event));
                std::future::ready((!was_absent).then(|| if *absent { Ok(Event::InitDone) } else { event }))
            });
            events.map(move |event| (kind, event)).boxed()
        };
        let watches = Kind::ALL.iter().copied().filter(|kind| kind.to_snapshot_kind().is_some()).map(watch).collect();
        let mut live = Self { loader: flags.create_loader(ManifestOrigin::Cluster)?, watches };
        let mut unlisted_count = live.watches.len();
        while unlisted_count > 0 {
            let event = tokio::time::timeout(LIST_TIMEOUT, live.apply_next_event())
                .await
                .context("the cluster does not answer")??;
            unlisted_count -= usize::from(matches!(event, Event::InitDone));
        }
        Ok(live)
    }

    /// Waits for one event and applies it. After an error some may have been missed: read the cluster again.
    pub async fn apply_next_event(&mut self) -> anyhow::Result<Event<RawObject>> {
        let (kind, event) = self.watches.next().await.context("every watch has ended")?;
        let resource = kind.resource();
        let event = match event {
            Ok(event) => event,
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) => bail!("{}", status.message),
            Err(error) => bail!("cannot read the cluster's {}: {error}", resource.plural),
        };
        match (&event, kind.to_snapshot_kind()) {
            (Event::InitApply(raw) | Event::Apply(raw), _) => {
                let add = |document: &manifests::Document| self.loader.add_document(document);
                // As in the controller, an unparsable object is skipped and the others are still loaded.
                if let Err(manifests::Error::Invalid { cause, .. }) =
                    manifests::read_object(&resource.api_version, &resource.kind, raw.json(), add)
                {
                    let note = format!("Skipping {cause}");
                    self.loader.notes.retain(|old| *old != note);
                    self.loader.notes.push(note);
                }
            }
            (Event::Delete(raw), Some(kind)) => self.loader.snapshot.remove_object(kind, &get_object_key(raw.meta())),
            _ => {}
        }
        Ok(event)
    }
}

fn is_absent(event: &watcher::Result<Event<RawObject>>) -> bool {
    matches!(event, Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404)
}
