//! Whether a selector matches a pod, a node or an address.

use ipnet::IpNet;

use crate::ipcache::IpCache;
use crate::labels::Labels;
use crate::objects::Profile;
use crate::objects::policy::{Attribute, Peer, PodSelector};

/// Ordered, so that `min` is "and" and `max` is "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Match {
    No,
    /// It depends on an object that has not arrived yet. Such a rule denies, and never allows.
    Maybe,
    Yes,
}

impl From<bool> for Match {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}

/// Who is behind an address.
#[derive(Clone, Copy)]
pub enum Who<'a> {
    /// With its Namespace's labels, if that has arrived.
    Pod(&'a Profile, Option<&'a Labels>),
    /// It is in a node's pod CIDR, and no Pod lists it yet.
    UnknownPod,
    Node {
        labels: &'a Labels,
        is_local: bool,
    },
    Outsider,
    /// An outsider whose own address is not known, as when a node has forwarded it. Of the ranges outside the
    /// cluster, only a whole family matches it.
    Anonymous,
}

impl<'a> Who<'a> {
    pub fn pod(profile: &'a Profile, ipcache: &'a IpCache) -> Self {
        Self::Pod(profile, ipcache.namespace_labels(&profile.namespace))
    }
}

impl PodSelector {
    pub(super) fn matches(&self, who: Who) -> Match {
        let (profile, namespace_labels) = match who {
            Who::Pod(profile, namespace_labels) => (profile, namespace_labels),
            Who::UnknownPod => return Match::Maybe,
            _ => return Match::No,
        };
        let mut outcome = Match::Yes;
        for (attribute, test) in &self.0 {
            let value = match (attribute, namespace_labels) {
                (Attribute::Namespace, _) => Some(&*profile.namespace),
                (Attribute::ServiceAccount, _) => Some(&*profile.service_account),
                (Attribute::Label(key), _) => profile.labels.get(key),
                (Attribute::NamespaceLabel(key), Some(labels)) => labels.get(key),
                (Attribute::NamespaceLabel(_), None) => {
                    outcome = Match::Maybe;
                    continue;
                }
            };
            if !test.passes(value) {
                return Match::No;
            }
        }
        outcome
    }
}

impl Peer {
    /// Whether it matches `who` at any address.
    pub(super) fn selects(&self, who: Who) -> Match {
        match (self, who) {
            (Self::Pods(selector), _) => selector.matches(who),
            (Self::UnknownPods, Who::UnknownPod) => Match::Yes,
            (Self::LocalNode, Who::Node { is_local, .. }) => is_local.into(),
            (Self::RemoteNodes, Who::Node { is_local, .. }) => (!is_local).into(),
            (Self::Nodes(selector), Who::Node { labels, .. }) => selector.matches(labels).into(),
            _ => Match::No,
        }
    }

    /// Whether it matches `who` by its addresses in `net`.
    pub(super) fn covers(&self, who: Who, net: &IpNet) -> bool {
        match (self, who) {
            (Self::Block(block), _) | (Self::Outside(block), Who::Outsider) => block.contains(net),
            (Self::Outside(block), Who::Anonymous) => {
                block.range.prefix_len() == 0 && block.range.contains(net)
            }
            _ => false,
        }
    }
}
