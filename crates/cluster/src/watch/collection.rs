//! The kinds of objects that are followed, and how each is asked for.

use bootlace_model::labels::Labels;
use bootlace_model::lb_ipam::Reserved;
use bootlace_model::objects::{EndpointSlice, Node, Service};
use bootlace_model::policy::{CidrGroup, Kind, Policy, Resource};
use bootlace_model::settings::ConfigMapData;
use ipnet::IpNet;

use crate::convert::{self, Converted, PodRole, VersionedApplicant};
use crate::link::{Request, escape};

/// Where a first list may come from. Every later one is current.
#[derive(Clone, Copy)]
pub enum Freshness {
    Current,
    /// The server's cache, which spares etcd but may lag. The watch brings what it lacks, so this suits a
    /// receiver that has nothing to remove.
    Cached,
}

/// What happens while the server refuses the watch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnRefusal {
    Warn,
    /// Also lists the collection as empty if it is forbidden, so that its receiver does not wait for ever.
    WarnAndClear,
    /// The agent does without it.
    Ignore,
}

/// What an answer consists of.
pub(super) enum Answer {
    List,
    Events,
}

pub struct Collection<T> {
    pub(super) what: &'static str,
    /// The newest API version first.
    pub(super) paths: Vec<String>,
    /// A cluster may lack the API; then the collection is empty.
    pub(super) optional: bool,
    /// The CustomResourceDefinition that brings the API.
    pub(super) crd: Option<String>,
    /// The server sends nothing but each object's metadata.
    pub(super) is_metadata: bool,
    pub(super) on_refusal: OnRefusal,
    /// Listed again from time to time, and not only after a break.
    pub(super) resyncs: bool,
    pub(super) labels: &'static str,
    pub(super) fields: String,
    /// Bounds the memory that a list needs.
    pub(super) page_size: u32,
    pub(super) freshness: Freshness,
    pub(super) convert: fn(&str) -> Option<Converted<T>>,
}

impl<T> Collection<T> {
    fn new(what: &'static str, paths: &[&str], convert: fn(&str) -> Option<Converted<T>>) -> Self {
        Self {
            what,
            paths: paths.iter().map(ToString::to_string).collect(),
            optional: false,
            crd: None,
            is_metadata: false,
            on_refusal: OnRefusal::Warn,
            resyncs: false,
            labels: "",
            fields: String::new(),
            page_size: 500,
            freshness: Freshness::Current,
            convert,
        }
    }

    fn read_as<U>(self, convert: fn(&str) -> Option<Converted<U>>) -> Collection<U> {
        Collection {
            what: self.what,
            paths: self.paths,
            optional: self.optional,
            crd: self.crd,
            is_metadata: self.is_metadata,
            on_refusal: self.on_refusal,
            resyncs: self.resyncs,
            labels: self.labels,
            fields: self.fields,
            page_size: self.page_size,
            freshness: self.freshness,
            convert,
        }
    }

    fn custom(what: &'static str, resource: Resource, convert: fn(&str) -> Option<Converted<T>>) -> Self {
        let path = |version| format!("/apis/{version}/{}", resource.plural);
        let paths = resource.api_versions.iter().map(path).collect();
        Self { paths, optional: true, crd: Some(resource.crd()), ..Self::new(what, &[], convert) }
    }

    fn labelled(self, labels: &'static str) -> Self {
        Self { labels, ..self }
    }

    fn having(self, fields: &str) -> Self {
        Self { fields: fields.into(), ..self }
    }

    pub(super) fn request(&self, query: String, answer: Answer) -> Request {
        let accept = match answer {
            _ if !self.is_metadata => return Request::get(query),
            Answer::List => "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
            Answer::Events => "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
        };
        Request::get(query).accepting(accept)
    }

    /// The end of a query.
    pub(super) fn selectors(&self) -> String {
        selectors(self.labels, &self.fields)
    }

    /// Selects nothing, and needs the same rights.
    pub(super) fn empty_selectors(&self) -> String {
        selectors("none,!none", &self.fields)
    }
}

impl Collection<Node> {
    pub fn nodes() -> Self {
        Self { page_size: 100, ..Self::new("Nodes", &["/api/v1/nodes"], convert::node) }
    }
}

impl Collection<Service> {
    pub(super) fn services() -> Self {
        Self::new("Services", &["/api/v1/services"], convert::service)
            .labelled("!service.kubernetes.io/service-proxy-name")
    }
}

impl Collection<EndpointSlice> {
    /// A slice of a Service that is not ours is harmless, so only the bulk of them is left out.
    pub(super) fn slices() -> Self {
        Self::new("EndpointSlices", &["/apis/discovery.k8s.io/v1/endpointslices"], convert::slice)
            .labelled("!service.kubernetes.io/headless")
    }

    pub fn api_servers() -> Self {
        let paths = &["/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"];
        Self::new("the API servers' endpoints", paths, convert::slice)
            .labelled("kubernetes.io/service-name=kubernetes")
    }
}

impl Collection<PodRole> {
    /// Pods that wait for a node or have finished can be many, and have no address.
    pub(super) fn pods() -> Self {
        Self::new("Pods", &["/api/v1/pods"], convert::pod_role)
            .having("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed")
    }
}

impl Collection<Labels> {
    pub fn namespaces() -> Self {
        Self::new("Namespaces", &["/api/v1/namespaces"], convert::namespace)
    }
}

impl Collection<Policy> {
    pub(super) fn policies(kind: Kind) -> Self {
        let (resource, convert) = (kind.resource(), convert::policy(kind));
        match kind {
            Kind::NetworkPolicy => {
                Self::new("NetworkPolicies", &["/apis/networking.k8s.io/v1/networkpolicies"], convert)
            }
            _ => Self {
                is_metadata: Kind::FOREIGN.contains(&kind),
                ..Self::custom(resource.plural, resource, convert)
            },
        }
    }
}

impl Collection<CidrGroup> {
    pub(super) fn cidr_groups() -> Self {
        Self::custom(Resource::CIDR_GROUPS.plural, Resource::CIDR_GROUPS, convert::cidr_group)
    }
}

impl Collection<()> {
    /// A whole one can have most of a megabyte, and its metadata a quarter of that.
    pub(super) fn crds() -> Self {
        let paths = &["/apis/apiextensions.k8s.io/v1/customresourcedefinitions"];
        Self {
            is_metadata: true,
            page_size: 50,
            ..Self::new("CustomResourceDefinitions", paths, convert::name_alone)
        }
    }
}

impl Collection<Vec<IpNet>> {
    pub(super) fn service_ranges() -> Self {
        let paths =
            &["/apis/networking.k8s.io/v1/servicecidrs", "/apis/networking.k8s.io/v1beta1/servicecidrs"];
        Self { optional: true, ..Self::new("ServiceCIDRs", paths, convert::service_ranges) }
    }

    /// RBAC grants a list of one name only to a request that selects it.
    pub(super) fn kubeadm_config() -> Self {
        let paths = &["/api/v1/namespaces/kube-system/configmaps"];
        Self {
            on_refusal: OnRefusal::Ignore,
            ..Self::new("kubeadm's configuration", paths, convert::kubeadm_config)
        }
        .having("metadata.name=kubeadm-config")
    }
}

impl Collection<ConfigMapData> {
    pub(super) fn config_map(namespace: &str, name: &str) -> Self {
        let path = format!("/api/v1/namespaces/{}/configmaps", escape(namespace));
        Self {
            on_refusal: OnRefusal::WarnAndClear,
            ..Self::new("the settings", &[&path], convert::config_map)
        }
        .having(&format!("metadata.name={name}"))
    }
}

impl Collection<VersionedApplicant> {
    pub fn applicants() -> Self {
        Self::new("Services", &["/api/v1/services"], convert::applicant)
    }
}

impl Collection<Vec<Reserved>> {
    /// All that LoadBalancer addresses must keep clear of.
    pub fn reservations() -> [Self; 3] {
        [
            Collection::nodes().read_as(convert::reserved_by_node),
            Collection::service_ranges().read_as(convert::reserved_by_service_ranges),
            Self::new(
                "the VIP's Pods",
                &["/api/v1/namespaces/kube-system/pods"],
                convert::reserved_by_vip_pod,
            )
            .labelled("app.kubernetes.io/name=bootlace-vip"),
        ]
    }
}

fn selectors(labels: &str, fields: &str) -> String {
    format!("&labelSelector={}&fieldSelector={}", escape(labels), escape(fields))
}
