//! MetalLB's pools, advertisements and peers: its objects, its old ConfigMap, and Kubespray's variable.

use std::collections::{HashMap, HashSet};

use serde_json::Value as Json;

use super::fields::{
    agreed, in_namespaces, note_unread, objects_of, renamed, scalar, selector, selects, title,
};
use crate::balancer::{Balancer, Fields, Owner, Peer, Pool};
use crate::limits;
use crate::value::Value;

fn pool(name: &Value, addresses: Option<&Value>, auto_assign: Option<&Value>) -> Pool {
    let addresses =
        addresses.map_or(&[][..], Value::one_or_many).iter().take(limits::ADD_ONS).cloned().collect();
    let mut pool = Pool::new(Owner::MetalLb, name.text().unwrap_or(""), &name.origin, addresses);
    pool.fields.extend(
        (auto_assign.and_then(Value::flag) == Some(false)).then(|| ("autoAssign".to_owned(), false.into())),
    );
    pool
}

/// MetalLB takes any of a list of selectors, and Bootlace one.
fn one_selector(balancer: &mut Balancer, owner: &str, part: &Value, key: &str) -> Option<Json> {
    match part.items_at(key) {
        [] => None,
        [only] => selector(Some(only)),
        _ => {
            balancer
                .leftovers
                .push((format!("`{key}` of {owner}, which holds several selectors"), part.origin_at(key)));
            None
        }
    }
}

pub fn read(balancer: &mut Balancer, objects: &[Value]) {
    let of_kind = |kind: &str| objects_of(objects, "metallb.io", kind);
    let (pools, l2, bgp) =
        (of_kind("IPAddressPool"), of_kind("L2Advertisement"), of_kind("BGPAdvertisement"));
    let names: HashSet<&str> = pools.iter().map(|pool| pool.text_at("metadata.name")).collect();
    let mut announcers = Vec::new();
    for advertisement in l2.iter().chain(&bgp) {
        let (spec, owner) = (advertisement.get("spec").unwrap_or(advertisement), title(advertisement));
        if advertisement.at("spec").is_some() {
            note_unread(
                balancer,
                &owner,
                spec,
                "ipAddressPools ipAddressPoolSelectors nodeSelectors interfaces communities aggregationLength aggregationLengthV6",
            );
        }
        for (key, whole) in [("aggregationLength", "32"), ("aggregationLengthV6", "128")] {
            balancer.leftovers.extend(
                spec.at(key)
                    .filter(|length| length.text() != Some(whole))
                    .map(|length| (format!("`{key}` of {owner}"), length.origin.clone())),
            );
        }
        let listed = spec.items_at("ipAddressPools");
        balancer.missing_pools.extend(
            listed
                .iter()
                .filter(|name| !names.is_empty() && name.text().is_some_and(|name| !names.contains(name)))
                .cloned(),
        );
        let listed: HashSet<&str> = listed.iter().filter_map(Value::text).collect();
        announcers.push((
            *advertisement,
            spec,
            listed,
            one_selector(balancer, &owner, spec, "nodeSelectors"),
        ));
    }
    for object in &pools {
        let name = object.at("metadata.name").unwrap_or(object);
        let mut pool = pool(name, object.at("spec.addresses"), object.at("spec.autoAssign"));
        allocation(balancer, object, &mut pool.fields);
        let covers = |spec: &Value, listed: &HashSet<&str>| {
            let selectors = spec.items_at("ipAddressPoolSelectors");
            (listed.is_empty() && selectors.is_empty())
                || listed.contains(&*pool.name)
                || selectors.iter().take(limits::DEPTH).any(|selector| selects(selector, object))
        };
        let own: Vec<_> = announcers.iter().filter(|(_, spec, listed, _)| covers(spec, listed)).collect();
        let by = |kind: &str| own.iter().any(|(advertisement, ..)| advertisement.text_at("kind") == kind);
        (pool.l2, pool.bgp) = (by("L2Advertisement"), by("BGPAdvertisement"));
        for (key, is_v4) in [("aggregationLength", true), ("aggregationLengthV6", false)] {
            let lengths = own.iter().filter_map(|(_, spec, ..)| spec.at(key));
            pool.aggregations.extend(
                lengths
                    .min_by_key(|length| length.text().and_then(|text| text.parse::<u8>().ok()))
                    .map(|length| (length.clone(), is_v4)),
            );
        }
        let on_link =
            own.iter().filter(|(advertisement, ..)| advertisement.text_at("kind") == "L2Advertisement");
        let devices = agreed(on_link.map(|(_, spec, ..)| {
            spec.at("interfaces").filter(|names| names.is_on()).and_then(Value::to_json)
        }));
        for (key, outcome) in
            [("nodeSelector", agreed(own.iter().map(|(.., nodes)| nodes.clone()))), ("interfaces", devices)]
        {
            match outcome {
                Ok(value) => pool.fields.extend(value.map(|value| (key.to_owned(), value))),
                Err(()) => balancer.leftovers.push((
                    format!("`{key}` for {}, on which its advertisements differ", title(object)),
                    name.origin.clone(),
                )),
            }
        }
        balancer.pools.push(pool);
    }

    let aliases: HashMap<&str, &str> = of_kind("Community")
        .into_iter()
        .flat_map(|object| object.items_at("spec.communities"))
        .map(|alias| (alias.text_at("name"), alias.text_at("value")))
        .collect();
    let communities = bgp
        .iter()
        .flat_map(|advertisement| advertisement.items_at("spec.communities"))
        .filter_map(Value::text);
    balancer.communities.extend(communities.map(|name| aliases.get(name).unwrap_or(&name).to_string()));
    for object in of_kind("BGPPeer") {
        let spec = object.get("spec").unwrap_or(object);
        note_unread(
            balancer,
            &title(object),
            spec,
            "myASN peerASN peerAddress peerPort holdTime keepaliveTime connectTime nodeSelectors password passwordSecret bfdProfile ebgpMultiHop enableGracefulRestart routerID disableMP",
        );
        let mut fields = renamed(
            spec,
            &[("peerAddress", "address"), ("peerASN", "asn"), ("peerPort", "port"), ("holdTime", "holdTime")],
        );
        for (path, key) in [("bfdProfile", "bfd"), ("ebgpMultiHop", "ebgpMultihop")] {
            fields.extend(spec.at(path).filter(|value| value.is_on()).map(|_| (key.to_owned(), true.into())));
        }
        fields.extend(
            one_selector(balancer, &title(object), spec, "nodeSelectors")
                .map(|nodes| ("nodeSelector".to_owned(), nodes)),
        );
        let has_password =
            ["password", "passwordSecret.name"].iter().any(|path| spec.at(path).is_some_and(Value::is_on));
        balancer.peers.push(Peer {
            origin: object.origin_at("metadata.name"),
            local_asn: spec.at("myASN").map_or(Json::Null, scalar),
            fields,
            has_password,
        });
    }
    // The kind that 0.13 began with.
    for object in of_kind("AddressPool") {
        balancer.leftovers.push((title(object), object.origin_at("metadata.name")));
    }
}

/// Which Services may use a pool.
fn allocation(balancer: &mut Balancer, object: &Value, fields: &mut Fields) {
    let (Some(allocation), owner) = (object.at("spec.serviceAllocation"), title(object)) else { return };
    note_unread(balancer, &owner, allocation, "namespaces namespaceSelectors serviceSelectors");
    let listed = allocation.items_at("namespaces");
    let selected = one_selector(balancer, &owner, allocation, "namespaceSelectors");
    if !listed.is_empty() && selected.is_some() {
        balancer.leftovers.push((
            format!("`namespaceSelectors` of {owner}, beside its list of namespaces"),
            allocation.origin.clone(),
        ));
    }
    let namespaces =
        if listed.is_empty() { selected } else { Some(in_namespaces(listed.iter().filter_map(Value::text))) };
    let services = one_selector(balancer, &owner, allocation, "serviceSelectors");
    fields.extend(
        [("namespaceSelector", namespaces), ("serviceSelector", services)]
            .into_iter()
            .filter_map(|(key, selector)| Some((key.to_owned(), selector?))),
    );
}

/// The ConfigMap's `config`, or the chart's `configInline`.
pub fn read_old_config(balancer: &mut Balancer, config: &Value) {
    for entry in config.items_at("address-pools").iter().take(limits::ADD_ONS) {
        let bgp = entry.text_at("protocol") == "bgp";
        note_unread(balancer, "MetalLB's pool", entry, "name protocol addresses auto-assign avoid-buggy-ips");
        balancer.pools.push(Pool {
            l2: !bgp,
            bgp,
            ..pool(entry.at("name").unwrap_or(entry), entry.at("addresses"), entry.at("auto-assign"))
        });
    }
    for entry in config.items_at("peers").iter().take(limits::ADD_ONS) {
        note_unread(
            balancer,
            "MetalLB's peer",
            entry,
            "peer-address peer-asn peer-port my-asn hold-time password node-selectors router-id",
        );
        let mut fields = renamed(
            entry,
            &[
                ("peer-address", "address"),
                ("peer-asn", "asn"),
                ("peer-port", "port"),
                ("hold-time", "holdTime"),
            ],
        );
        fields.extend(
            one_selector(balancer, "MetalLB's peer", entry, "node-selectors")
                .map(|nodes| ("nodeSelector".to_owned(), nodes)),
        );
        balancer.peers.push(Peer {
            origin: entry.origin.clone(),
            local_asn: entry.at("my-asn").map_or(Json::Null, scalar),
            fields,
            has_password: entry.at("password").is_some(),
        });
    }
}

/// Kubespray's `metallb_config`.
pub fn read_kubespray(balancer: &mut Balancer, config: &Value) {
    let on_link: HashSet<&str> = config.items_at("layer2").iter().filter_map(Value::text).collect();
    let peers = config.at("layer3.metallb_peers").map_or(&[][..], Value::entries);
    for entry in config.at("address_pools").map_or(&[][..], Value::entries).iter().take(limits::ADD_ONS) {
        let (name, l2) = (Value::string(&entry.key, &entry.value.origin), on_link.contains(&*entry.key));
        balancer.pools.push(Pool {
            l2,
            bgp: !l2 && !peers.is_empty(),
            ..pool(&name, entry.value.at("ip_range"), entry.value.at("auto_assign"))
        });
    }
    for peer in peers.iter().take(limits::ADD_ONS).map(|entry| &entry.value) {
        note_unread(
            balancer,
            "MetalLB's peer",
            peer,
            "peer_address peer_asn peer_port my_asn hold_time password address_pool",
        );
        let fields = renamed(
            peer,
            &[
                ("peer_address", "address"),
                ("peer_asn", "asn"),
                ("peer_port", "port"),
                ("hold_time", "holdTime"),
            ],
        );
        balancer.peers.push(Peer {
            origin: peer.origin.clone(),
            local_asn: peer.at("my_asn").map_or(Json::Null, scalar),
            fields,
            has_password: peer.at("password").is_some(),
        });
    }
}
