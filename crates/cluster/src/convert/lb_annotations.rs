//! What a Service asks of a load balancer, in the annotations of Bootlace, MetalLB, Cilium and kube-vip.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bootlace_model::lb_ipam::{REQUEST_ANNOTATION, Sharing};
use bootlace_model::net::Family;

use super::{Fields, split_list};

const MOST_ADDRESSES: usize = 64;

const SPEC_FIELD: &str = "spec.loadBalancerIP";
const KUBE_VIP_ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
/// Each list has the newer spelling first.
const ADDRESSES: [&str; 6] = [
    REQUEST_ANNOTATION,
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
    KUBE_VIP_ADDRESSES,
];
const POOL: [&str; 3] = ["bootlace.io/pool", "metallb.io/address-pool", "metallb.universe.tf/address-pool"];
const KEY_WITHIN_NAMESPACE: [&str; 3] =
    ["bootlace.io/sharing-key", "lbipam.cilium.io/sharing-key", "io.cilium/lb-ipam-sharing-key"];
const SHARING_NAMESPACES: [&str; 2] =
    ["lbipam.cilium.io/sharing-cross-namespace", "io.cilium/lb-ipam-sharing-cross-namespace"];
const KEY_ACROSS_NAMESPACES: [&str; 2] =
    ["metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];

#[derive(Default, serde::Deserialize)]
pub(super) struct Annotations(BTreeMap<Box<str>, Box<str>>);

impl Annotations {
    fn first_of(&self, keys: &[&str]) -> Option<&str> {
        keys.iter()
            .filter_map(|key| self.0.get(*key))
            .map(|value| value.trim())
            .find(|value| !value.is_empty())
    }

    pub fn pool(&self) -> Option<Box<str>> {
        self.first_of(&POOL).map(Box::from)
    }

    pub fn sharing(&self) -> Option<Sharing> {
        let listed =
            || split_list(self.first_of(&SHARING_NAMESPACES)).map(|name| name.trim().into()).collect();
        let within =
            self.first_of(&KEY_WITHIN_NAMESPACE).map(|key| Sharing { key: key.into(), namespaces: listed() });
        // kube-vip has no key: Services that ask for the same address share it.
        let across = self
            .first_of(&KEY_ACROSS_NAMESPACES)
            .or(self.first_of(&[KUBE_VIP_ADDRESSES]).and(Some("kube-vip")));
        within.or(across.map(|key| Sharing { key: key.into(), namespaces: vec!["*".into()] }))
    }

    /// A Service that has moved between load balancers may ask in several ways, which must then agree.
    pub fn requested(&self, spec_field: Option<&str>, fields: &mut Fields) -> Vec<IpAddr> {
        let sources =
            ADDRESSES.map(|key| (key, self.first_of(&[key]))).into_iter().chain([(SPEC_FIELD, spec_field)]);
        let mut lists: Vec<_> =
            sources.map(|(key, text)| (key, fields.addresses(key, split_list(text)))).collect();
        if let Some((key, _)) = lists.iter().find(|(_, list)| list.iter().any(IpAddr::is_unspecified)) {
            fields.flaws.push(format!("{key} asks for an address by DHCP, which Bootlace does not do"));
        }
        lists.sort_by_key(|(_, list)| std::cmp::Reverse(list.len()));
        let mut requested: Vec<IpAddr> = Vec::new();
        for (key, list) in lists {
            let settled = requested.len();
            for address in list {
                // Only Cilium gives a Service several of one family.
                let rivals = &requested[..if key.contains("cilium") { settled } else { requested.len() }];
                match rivals.iter().find(|other| Family::of(address).has(**other)) {
                    _ if requested.contains(&address) => {}
                    Some(other) => fields.flaws.push(format!("both {other} and {address} are requested")),
                    None if requested.len() < MOST_ADDRESSES => requested.push(address),
                    None => fields.flaws.push(format!("{key} has more than {MOST_ADDRESSES} addresses")),
                }
                if !fields.flaws.is_empty() {
                    return requested;
                }
            }
        }
        requested
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn requested(annotations: Value, spec_field: &str) -> Result<String, String> {
        let mut fields = Fields::default();
        let addresses = serde_json::from_value::<Annotations>(annotations)
            .unwrap()
            .requested(Some(spec_field), &mut fields);
        fields.flaws.pop().map_or(Ok(format!("{addresses:?}")), Err)
    }

    #[test]
    fn every_spelling_counts_and_those_that_disagree_are_refused() {
        for key in ADDRESSES {
            assert_eq!(
                requested(json!({key: "10.0.0.1, fd00::1"}), "10.0.0.1").unwrap(),
                "[10.0.0.1, fd00::1]"
            );
            assert!(requested(json!({key: "10.0.0.1"}), "10.0.0.2").unwrap_err().starts_with("both"));
            assert_eq!(
                requested(json!({key: "10.0.0.1,10.0.0.2"}), "").is_ok(),
                key.contains("cilium"),
                "{key}"
            );
        }
        assert!(requested(json!({KUBE_VIP_ADDRESSES: "0.0.0.0"}), "").unwrap_err().contains("DHCP"));
    }
}
