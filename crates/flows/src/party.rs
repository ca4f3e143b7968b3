//! Who is behind one end of a flow, in Cilium's terms.

use std::sync::Arc;

use bootlace_model::ipcache::CachedPod;

const NAMESPACE_LABEL: &str = "io.kubernetes.pod.namespace";
/// Cilium gives pods the identities from here up to 2²⁴.
const FIRST_POD_IDENTITY: u64 = 256;

#[derive(Clone, Debug)]
pub enum Party {
    LocalPod(Arc<CachedPod>),
    RemotePod(Arc<CachedPod>),
    /// This node, with its pods on the host's network.
    Host,
    /// Another node, by name.
    Node(Arc<str>),
    /// Outside the cluster, with the name under which the client looked it up.
    World(Option<Arc<str>>),
    /// An address of the cluster that no known pod has.
    Unknown,
}

/// FNV-1a, which is the same on every node and in every release.
pub(crate) fn fingerprint<'a>(words: impl IntoIterator<Item = &'a str>) -> u64 {
    let bytes = words.into_iter().flat_map(|word| word.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl Party {
    pub fn pod(&self) -> Option<&CachedPod> {
        if let Self::LocalPod(pod) | Self::RemotePod(pod) = self { Some(pod) } else { None }
    }

    pub(crate) fn namespace(&self) -> &str {
        self.pod().map_or("", |pod| &pod.name.namespace)
    }

    pub(crate) fn pod_name(&self) -> &str {
        self.pod().map_or("", |pod| &pod.name.name)
    }

    /// Its kind and its name.
    pub(crate) fn workload(&self) -> Option<(&str, &str)> {
        self.pod()?.pod.workload.as_ref().map(|workload| (&*workload.kind, &*workload.name))
    }

    pub(crate) fn node<'a>(&'a self, this_node: &'a str) -> &'a str {
        match self {
            Self::LocalPod(_) | Self::Host => this_node,
            Self::RemotePod(resident) => &resident.pod.node,
            Self::Node(name) => name,
            Self::World(_) | Self::Unknown => "",
        }
    }

    pub(crate) fn dns_name(&self) -> Option<&str> {
        if let Self::World(name) = self { name.as_deref() } else { None }
    }

    /// The name and number that Cilium reserves for what is no pod.
    pub(crate) fn reserved(&self) -> Option<(&'static str, u32)> {
        match self {
            Self::LocalPod(_) | Self::RemotePod(_) => None,
            Self::Unknown => Some(("unknown", 0)),
            Self::Host => Some(("host", 1)),
            Self::World(_) => Some(("world", 2)),
            Self::Node(_) => Some(("remote-node", 6)),
        }
    }

    /// Pods with the same namespace and labels share one. It is a hash, and decides nothing.
    pub(crate) fn identity(&self) -> u32 {
        let of_labels = || {
            let hash = fingerprint(self.label_pairs().flat_map(|(key, value)| [key, value]));
            (FIRST_POD_IDENTITY + hash % ((1 << 24) - FIRST_POD_IDENTITY)) as u32
        };
        self.reserved().map_or_else(of_labels, |(_, number)| number)
    }

    pub(crate) fn label_source(&self) -> &'static str {
        if self.pod().is_some() { "k8s" } else { "reserved" }
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.label_pairs().find_map(|(other, value)| (other == key).then_some(value))
    }

    /// Like `k8s:app=web` or `reserved:world`, in order.
    pub(crate) fn labels(&self) -> Vec<String> {
        let spell = |(key, value)| match value {
            "" => format!("{}:{key}", self.label_source()),
            _ => format!("{}:{key}={value}", self.label_source()),
        };
        let mut labels: Vec<_> = self.label_pairs().map(spell).collect();
        labels.sort();
        labels
    }

    /// A pod cannot claim another namespace by giving itself that label.
    fn label_pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self.pod().into_iter().flat_map(|resident| resident.pod.profile.labels.iter());
        let given = self.reserved().map_or((NAMESPACE_LABEL, self.namespace()), |(name, _)| (name, ""));
        own.filter(|(key, _)| *key != NAMESPACE_LABEL).chain([given])
    }
}
