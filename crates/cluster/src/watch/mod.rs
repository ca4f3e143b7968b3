//! Lists collections, and follows their changes.

mod collection;
mod follower;
mod list;
mod resync;

use bootlace_model::objects::{Change, Name, Update};
use bootlace_model::policy::Kind;
use bootlace_model::settings::ConfigMapData;
use tokio::sync::mpsc;

pub use self::collection::{Collection, Freshness};
pub use self::follower::follow;
use crate::api::Api;
use crate::convert::{PodRole, TRUSTED_NAMESPACE};
use crate::link::Failure;

const QUEUE: usize = 256;

impl Api {
    /// Follows everything that an agent acts on, until the receiver is dropped. `freshness` is that of the
    /// Services and their slices. What policy and routes go by is always current.
    pub fn watch(&self, freshness: Freshness) -> mpsc::Receiver<Update> {
        let (sender, receiver) = mpsc::channel(QUEUE);
        let services = Collection { freshness, ..Collection::services() };
        let slices = Collection { freshness, ..Collection::slices() };
        tokio::spawn(mirror(self, Collection::nodes(), &sender, Update::Nodes));
        tokio::spawn(mirror(self, services, &sender, Update::Services));
        tokio::spawn(mirror(self, slices, &sender, Update::Slices));
        tokio::spawn(mirror_pods(self.clone(), sender.clone()));
        tokio::spawn(mirror(self, Collection::kubeadm_config(), &sender, Update::KubeadmConfig));
        tokio::spawn(mirror(self, Collection::namespaces(), &sender, Update::Namespaces));
        for kind in Kind::all() {
            tokio::spawn(mirror(self, Collection::policies(kind), &sender, move |it| {
                Update::Policies(kind, it)
            }));
        }
        tokio::spawn(mirror(self, Collection::cidr_groups(), &sender, Update::CidrGroups));
        tokio::spawn(follow_crds(self.clone(), sender.clone()));
        tokio::spawn(mirror(self, Collection::service_ranges(), &sender, Update::ServiceRanges));
        receiver
    }

    /// Follows one ConfigMap. `None` says that it is absent or forbidden. A version may be repeated.
    pub fn watch_config_map(&self, namespace: &str, name: &str) -> mpsc::Receiver<Option<ConfigMapData>> {
        let (sender, receiver) = mpsc::channel(1);
        let data = |change| match change {
            Change::Applied(_, data) => Some(data),
            Change::Listed(all) => all.into_iter().next().map(|(_, data)| data),
            Change::Deleted(_) => None,
        };
        tokio::spawn(mirror(self, Collection::config_map(namespace, name), &sender, data));
        receiver
    }

    /// Lists once. Failover abandons it.
    pub(crate) async fn list<T>(&self, collection: Collection<T>) -> Result<Vec<(Name, T)>, Failure> {
        let (link, replaced) = self.connected().await;
        tokio::select! {
            listing = list::list(&link, &collection) => Ok(listing?.objects),
            () = replaced => Err(Failure::silence()),
        }
    }
}

/// For a receiver that keeps a copy and acts on it, so that an error in the copy must not last.
fn mirror<T, U, W: Fn(Change<T>) -> U + Send + Sync + 'static>(
    api: &Api,
    collection: Collection<T>,
    out: &mpsc::Sender<U>,
    wrap: W,
) -> impl Future<Output = ()> + use<T, U, W> {
    follow(api.clone(), Collection { resyncs: true, ..collection }, out.clone(), wrap)
}

/// Tells the followers of custom resources when to ask again. It ends with `out`.
async fn follow_crds(api: Api, out: mpsc::Sender<Update>) {
    let (sender, mut changes) = mpsc::channel::<Change<()>>(QUEUE);
    let store = async {
        while let Some(change) = changes.recv().await {
            api.crds.send_modify(|all| {
                for (name, exists) in change.into_edits(all.iter()) {
                    if exists.is_some() {
                        all.insert(name)
                    } else {
                        all.remove(&name)
                    };
                }
            });
        }
    };
    tokio::select! {
        () = follow(api.clone(), Collection::crds(), sender, |change| change) => {}
        () = store => {}
        () = out.closed() => {}
    }
}

/// One watch serves both roles. The controller manager's labels differ by distribution, so no selector finds it.
async fn mirror_pods(api: Api, out: mpsc::Sender<Update>) {
    let (sender, mut changes) = mpsc::channel(QUEUE);
    let forward = async {
        while let Some(change) = changes.recv().await {
            for update in by_role(change) {
                let _ = out.send(update).await;
            }
        }
    };
    tokio::select! {
        () = mirror(&api, Collection::pods(), &sender, |change| change) => {}
        () = forward => {}
        () = out.closed() => {}
    }
}

fn by_role(change: Change<PodRole>) -> Vec<Update> {
    match change {
        Change::Applied(name, PodRole::Networked(pod)) => vec![Update::Pods(Change::Applied(name, pod))],
        Change::Applied(name, PodRole::ControllerManager(ranges)) => {
            vec![Update::ControllerManagers(Change::Applied(name, ranges))]
        }
        Change::Deleted(name) if &*name.namespace == TRUSTED_NAMESPACE => {
            vec![
                Update::ControllerManagers(Change::Deleted(name.clone())),
                Update::Pods(Change::Deleted(name)),
            ]
        }
        Change::Deleted(name) => vec![Update::Pods(Change::Deleted(name))],
        Change::Listed(all) => {
            let (mut managers, mut pods) = (Vec::new(), Vec::with_capacity(all.len()));
            for (name, role) in all {
                match role {
                    PodRole::Networked(pod) => pods.push((name, pod)),
                    PodRole::ControllerManager(ranges) => managers.push((name, ranges)),
                }
            }
            // First, so that an agent that has all its lists has the ranges too.
            vec![Update::ControllerManagers(Change::Listed(managers)), Update::Pods(Change::Listed(pods))]
        }
    }
}
