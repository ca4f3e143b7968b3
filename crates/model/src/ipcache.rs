//! Who is behind an address: every pod of the cluster that has a network of its own.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::labels::Labels;
use crate::objects::{Change, Name, Pod, Profile};

/// With the value `true` on a Namespace: what policy denies its pods is reported, and let through.
pub const AUDIT_LABEL: &str = "bootlace.io/policy-audit";

#[derive(Debug, PartialEq)]
pub struct CachedPod {
    pub name: Name,
    pub pod: Pod,
}

#[derive(Default)]
pub struct IpCache {
    pods: HashMap<Name, Arc<CachedPod>>,
    /// Several only while a Pod outlives its node.
    holders: HashMap<IpAddr, Vec<Arc<CachedPod>>>,
    /// One copy of each, and how many pods share it.
    profiles: HashMap<Arc<Profile>, usize>,
    namespaces: HashMap<Name, Labels>,
    changes: Changes,
}

#[derive(Default)]
pub struct Changes {
    /// Their holder, or its profile, may be another.
    pub addresses: HashSet<IpAddr>,
    /// Their labels are others.
    pub namespaces: HashSet<Box<str>>,
}

fn newest(holders: &[Arc<CachedPod>]) -> Option<&Arc<CachedPod>> {
    holders.iter().max_by_key(|holder| (&holder.pod.created, &holder.name))
}

impl IpCache {
    pub fn apply_pod(&mut self, change: Change<Pod>) {
        for (name, pod) in change.into_edits(self.pods.keys()) {
            let held = self.pods.get(&name).cloned();
            if held.as_ref().map(|held| &held.pod) == pod.as_ref() {
                continue;
            }
            if let Some(held) = held {
                self.remove(&held);
            }
            if let Some(pod) = pod {
                self.insert(name, pod);
            }
        }
    }

    pub fn apply_namespace(&mut self, change: Change<Labels>) {
        for (name, labels) in change.into_edits(self.namespaces.keys()) {
            if self.namespaces.get(&name) != labels.as_ref() {
                self.changes.namespaces.insert(name.name.as_str().into());
            }
            match labels {
                Some(labels) => self.namespaces.insert(name, labels),
                None => self.namespaces.remove(&name),
            };
        }
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub fn pod(&self, name: &Name) -> Option<&Arc<CachedPod>> {
        self.pods.get(name)
    }

    /// `uid` tells pods of one name apart, where the runtime provides it.
    pub fn profile(&self, name: &Name, uid: Option<&str>) -> Option<&Arc<Profile>> {
        let pod = &self.pod(name)?.pod;
        uid.is_none_or(|uid| *uid == *pod.uid).then_some(&pod.profile)
    }

    /// Of several pods that list the address, the youngest.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Arc<CachedPod>> {
        newest(self.holders(address))
    }

    pub fn holders(&self, address: IpAddr) -> &[Arc<CachedPod>] {
        self.holders.get(&address).map_or(&[], Vec::as_slice)
    }

    /// That of [`Self::pod_at`] for each, with no lookup.
    pub fn profiles_by_address(&self) -> impl Iterator<Item = (IpAddr, &Arc<Profile>)> {
        self.holders.iter().filter_map(|(address, holders)| Some((*address, &newest(holders)?.pod.profile)))
    }

    pub fn namespace_labels(&self, namespace: &str) -> Option<&Labels> {
        self.namespaces.get(&Name::new("", namespace))
    }

    pub fn is_audited(&self, namespace: &str) -> bool {
        self.namespace_labels(namespace).is_some_and(|labels| labels.get(AUDIT_LABEL) == Some("true"))
    }

    fn insert(&mut self, name: Name, mut pod: Pod) {
        let shared = self.profiles.entry(pod.profile);
        pod.profile = shared.key().clone();
        *shared.or_default() += 1;
        let cached = Arc::new(CachedPod { name: name.clone(), pod });
        for address in &cached.pod.addresses {
            self.holders.entry(*address).or_insert_with(|| Vec::with_capacity(1)).push(cached.clone());
            self.changes.addresses.insert(*address);
        }
        self.pods.insert(name, cached);
    }

    fn remove(&mut self, cached: &Arc<CachedPod>) {
        self.pods.remove(&cached.name);
        match self.profiles.get_mut(&cached.pod.profile) {
            Some(1) | None => drop(self.profiles.remove(&cached.pod.profile)),
            Some(pods) => *pods -= 1,
        }
        for address in &cached.pod.addresses {
            let mut holders = self.holders.remove(address).unwrap_or_default();
            holders.retain(|holder| !Arc::ptr_eq(holder, cached));
            self.holders.extend((!holders.is_empty()).then_some((*address, holders)));
            self.changes.addresses.insert(*address);
        }
    }
}

#[test]
fn an_address_belongs_to_the_youngest_pod_that_lists_it() {
    let address = IpAddr::from([10, 42, 0, 2]);
    let name = |name| Name::new("shop", name);
    let pod = |created: &str| Pod { created: created.into(), addresses: vec![address], ..Pod::default() };
    let holder = |ipcache: &IpCache| ipcache.pod_at(address).map(|holder| holder.name.clone());

    let mut ipcache = IpCache::default();
    ipcache.apply_pod(Change::Listed(vec![(name("new"), pod("2026")), (name("stuck"), pod("2025"))]));
    assert_eq!((holder(&ipcache), ipcache.profiles.len()), (Some(name("new")), 1));
    ipcache.take_changes();

    ipcache.apply_pod(Change::Deleted(name("new")));
    assert_eq!(holder(&ipcache), Some(name("stuck")));
    assert_eq!(ipcache.take_changes().addresses, [address].into());

    ipcache.apply_pod(Change::Listed(Vec::new()));
    assert_eq!((ipcache.holders.len(), ipcache.profiles.len()), (0, 0));
}
