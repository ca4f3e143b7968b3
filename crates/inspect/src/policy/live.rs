//! Fetches from the cluster only what one verdict needs, so that between pods rights in two namespaces are enough.

use std::collections::BTreeSet;

use anyhow::anyhow;
use bootlace_check::Manifest;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_model::objects::Name;
use bootlace_model::policy::{self, Resource};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, ResourceExt};

use super::objects::{Objects, WORKLOADS, text};
use super::query::{Query, Target};
use super::{network, parties};
use crate::Progress;
use crate::installation::{AGENT_LABEL, ask, connect, list};

/// A kind and its `apiVersion`.
type Kind = (&'static str, &'static str);
type Fetched = Result<Vec<Manifest>, Problem>;

const POD: Kind = ("Pod", "v1");
const NODE: Kind = ("Node", "v1");
const NAMESPACE: Kind = ("Namespace", "v1");
const SERVICE: Kind = ("Service", "v1");
const SLICE: Kind = ("EndpointSlice", "discovery.k8s.io/v1");

pub struct Cluster(pub Client);

impl Cluster {
    pub async fn connect(args: &ClusterArgs, progress: Progress) -> anyhow::Result<Self> {
        connect(args, progress).await.map(Self).map_err(failure)
    }

    /// What tells who the two ends are, and the way between them.
    pub async fn ends(&self, query: &Query) -> anyhow::Result<Objects> {
        let mut objects = Objects::default();
        let targets = [&query.from, &query.to];
        let by_address = targets.iter().any(|target| matches!(target, Target::Address(_)));
        if by_address {
            for kind in [POD, NODE, SERVICE] {
                add(&mut objects, self.list(kind, None, "").await)?;
            }
        }
        for target in targets {
            let Target::Named { name, kind } = target else { continue };
            if !by_address {
                add(&mut objects, self.list(POD, Some(&name.namespace), "").await)?;
            }
            self.add_workload(&mut objects, name, kind.as_deref()).await?;
        }

        if let Target::Address(address) = query.to {
            for (name, _) in network::services_at(&objects, address, query.port.0)? {
                let label = format!("kubernetes.io/service-name={}", name.name);
                add(&mut objects, self.list(SLICE, Some(&name.namespace), &label).await)?;
            }
        }
        for target in targets.into_iter().filter(|_| !by_address) {
            if let Target::Named { name, kind } = target
                && let (_, pod) = parties::named(&objects, name, kind.as_deref())?
                && parties::is_host_network(&pod)
                && pod["spec"]["nodeName"].is_string()
            {
                add(&mut objects, if_allowed(self.get(NODE, None, text(&pod, "/spec/nodeName")).await))?;
                add(&mut objects, if_allowed(self.list(POD, None, AGENT_LABEL).await))?;
            }
        }
        if let Some(Name { namespace, name }) = network::settings_config_map(&objects) {
            add(&mut objects, if_allowed(self.get(("ConfigMap", "v1"), Some(&namespace), &name).await))?;
        }
        Ok(objects)
    }

    /// `None` without such a Service, or for a headless one.
    pub async fn cluster_ip(&self, name: &Name) -> anyhow::Result<Option<std::net::IpAddr>> {
        let services = self.get(SERVICE, Some(&name.namespace), &name.name).await.map_err(failure)?;
        Ok(services.first().and_then(|service| text(&service.object, "/spec/clusterIP").parse().ok()))
    }

    /// All that any verdict could need.
    pub async fn everything(&self) -> anyhow::Result<Objects> {
        let mut objects = Objects::default();
        for kind in [POD, NODE, NAMESPACE, SERVICE, SLICE] {
            add(&mut objects, self.list(kind, None, "").await)?;
        }
        self.add_policies(&mut objects, None).await.map(|()| objects)
    }

    /// Those of these namespaces or else of all, those of the whole cluster, and what they refer to.
    pub async fn add_policies(
        &self,
        objects: &mut Objects,
        namespaces: Option<BTreeSet<Box<str>>>,
    ) -> anyhow::Result<()> {
        for namespace in namespaces.iter().flatten() {
            add(objects, self.get(NAMESPACE, None, namespace).await)?;
        }
        for kind in policy::Kind::ENFORCED {
            let scopes = namespaces.as_ref().filter(|_| kind.is_namespaced());
            let scopes: Vec<_> = scopes.map_or(vec![None], |all| all.iter().map(|it| Some(&**it)).collect());
            for scope in scopes {
                match self.list_served(kind.resource(), scope).await {
                    Err(problem)
                        if problem.reason == Reason::Forbidden && kind != policy::Kind::NetworkPolicy =>
                    {
                        objects.notes.push(format!(
                            "you may not list {kind} objects, so any that exist are not counted"
                        ));
                    }
                    fetched => objects.policies.extend(fetched.map_err(failure)?),
                }
            }
        }
        let text: String = objects.policies.iter().map(|manifest| manifest.object.to_string()).collect();
        if text.contains("cidrGroup") {
            add(objects, self.list_served(Resource::CIDR_GROUPS, None).await)?;
        }
        if ["toServices", "kube-apiserver", "nodeSelector"].iter().any(|word| text.contains(word)) {
            add(objects, self.list(SERVICE, None, "").await)?;
            add(objects, self.list(SLICE, None, "").await)?;
        }
        Ok(())
    }

    /// In the newest version that the server has. Nothing without the CRD.
    async fn list_served(&self, resource: Resource, namespace: Option<&str>) -> Fetched {
        for &version in resource.api_versions {
            let action = format!("discover {version}");
            let served = ask(&action, async {
                match self.0.list_api_group_resources(version).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
                    found => found.map(|it| it.resources.iter().any(|it| it.name == resource.plural)),
                }
            });
            if served.await? {
                return self.list((resource.kind, version), namespace, "").await;
            }
        }
        Ok(Vec::new())
    }

    /// Its pods may tell enough, so a refusal counts only if they do not.
    async fn add_workload(
        &self,
        objects: &mut Objects,
        name: &Name,
        kind: Option<&str>,
    ) -> anyhow::Result<()> {
        let is_found = |objects: &Objects| parties::named(objects, name, kind).is_ok();
        if kind.is_none() && !objects.versions("Pod", name).is_empty() {
            return Ok(());
        }
        let mut refusal = Ok(Vec::new());
        for workload in WORKLOADS {
            match self.get(workload, Some(&name.namespace), &name.name).await {
                Err(problem) if problem.reason == Reason::Forbidden => refusal = Err(problem),
                fetched => add(objects, fetched)?,
            }
        }
        // An operator's own kind may own the pods through one of these.
        for workload in WORKLOADS {
            if !is_found(objects) {
                add(objects, if_allowed(self.list(workload, Some(&name.namespace), "").await))?;
            }
        }
        if is_found(objects) { Ok(()) } else { add(objects, refusal) }
    }

    async fn list(&self, kind: Kind, namespace: Option<&str>, labels: &str) -> Fetched {
        let objects = list(&format!("{} objects", kind.0), &self.api(kind, namespace), labels).await?;
        Ok(objects.into_iter().map(|object| manifest(kind, object)).collect())
    }

    async fn get(&self, kind: Kind, namespace: Option<&str>, name: &str) -> Fetched {
        let object = ask(&format!("get {} {name}", kind.0), self.api(kind, namespace).get_opt(name)).await?;
        Ok(object.into_iter().map(|object| manifest(kind, object)).collect())
    }

    fn api(&self, (kind, version): Kind, namespace: Option<&str>) -> Api<DynamicObject> {
        let (group, version) = version.split_once('/').unwrap_or(("", version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.0.clone(), namespace, &resource),
            None => Api::all_with(self.0.clone(), &resource),
        }
    }
}

/// The items of a list do not name their kind.
fn manifest((kind, version): Kind, mut object: DynamicObject) -> Manifest {
    let place = format!("{kind} {}", Name::new(&object.namespace().unwrap_or_default(), &object.name_any()));
    object.metadata.managed_fields = None;
    let mut object = serde_json::to_value(object).unwrap_or_default();
    (object["kind"], object["apiVersion"]) = (kind.into(), version.into());
    Manifest { place, object, unread: None }
}

/// A cluster has one version of each object, so one that was fetched before stays.
fn add(objects: &mut Objects, fetched: Fetched) -> anyhow::Result<()> {
    for manifest in fetched.map_err(failure)? {
        let field = |pointer| text(&manifest.object, pointer);
        let name = Name::new(field("/metadata/namespace"), field("/metadata/name"));
        if objects.versions(field("/kind"), &name).is_empty() {
            objects.add(manifest);
        }
    }
    Ok(())
}

fn if_allowed(fetched: Fetched) -> Fetched {
    fetched.or_else(|problem| if problem.reason == Reason::Forbidden { Ok(Vec::new()) } else { Err(problem) })
}

fn failure(problem: Problem) -> anyhow::Error {
    anyhow!("{problem}")
}
