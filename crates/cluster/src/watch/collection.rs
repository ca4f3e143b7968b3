//! The kinds of objects that are followed, and how each is asked for.

use bootlace_model::labels::Labels;
use bootlace_model::lb_ipam::Reserved;
use bootlace_model::objects::{EndpointSlice, Node, Service};
use bootlace_model::policy::Policy;
use ipnet::IpNet;

use crate::convert::{self, Converted, PodRole, VersionedApplicant};

/// Where a first list may come from. Every later one is current.
#[derive(Clone, Copy)]
pub enum Freshness {
    Current,
    /// The server's cache, which spares etcd but may lag. The watch brings what it lacks, so this suits a
    /// receiver that has nothing to remove.
    Cached,
}

pub struct Collection<T> {
    pub(super) what: &'static str,
    /// The newest API version first.
    pub(super) paths: &'static [&'static str],
    /// A cluster may lack the API; then the collection is empty.
    pub(super) optional: bool,
    /// The agent does without it, so a refusal is no warning.
    pub(super) is_hint: bool,
    /// Listed again from time to time, and not only after a break.
    pub(super) resyncs: bool,
    pub(super) labels: &'static str,
    pub(super) fields: &'static str,
    /// Bounds the memory that a list needs.
    pub(super) page_size: u32,
    pub(super) freshness: Freshness,
    pub(super) convert: fn(&str) -> Option<Converted<T>>,
}

impl<T> Collection<T> {
    fn new(
        what: &'static str,
        paths: &'static [&'static str],
        convert: fn(&str) -> Option<Converted<T>>,
    ) -> Self {
        Self {
            what,
            paths,
            optional: false,
            is_hint: false,
            resyncs: false,
            labels: "",
            fields: "",
            page_size: 500,
            freshness: Freshness::Current,
            convert,
        }
    }

    fn read_as<U>(self, convert: fn(&str) -> Option<Converted<U>>) -> Collection<U> {
        let Self { what, paths, optional, is_hint, resyncs, labels, fields, page_size, freshness, .. } = self;
        Collection { what, paths, optional, is_hint, resyncs, labels, fields, page_size, freshness, convert }
    }

    fn labelled(self, labels: &'static str) -> Self {
        Self { labels, ..self }
    }

    fn having(self, fields: &'static str) -> Self {
        Self { fields, ..self }
    }

    /// The end of a query.
    pub(super) fn selectors(&self) -> String {
        selectors(self.labels, self.fields)
    }

    /// Selects nothing, and needs the same rights.
    pub(super) fn empty_selectors(&self) -> String {
        selectors("none,!none", self.fields)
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
    pub(super) fn namespaces() -> Self {
        Self::new("Namespaces", &["/api/v1/namespaces"], convert::namespace)
    }
}

impl Collection<Policy> {
    pub(super) fn policies() -> Self {
        Self::new("NetworkPolicies", &["/apis/networking.k8s.io/v1/networkpolicies"], convert::policy)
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
        Self { is_hint: true, ..Self::new("kubeadm's configuration", paths, convert::kubeadm_config) }
            .having("metadata.name=kubeadm-config")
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

pub(super) fn escape(value: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    value
        .bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
