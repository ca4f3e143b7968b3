//! kube-vip's BGP peers, and the ranges of its cloud provider.

use serde_json::Value as Json;

use super::fields::{in_namespaces, scalar};
use crate::balancer::{Balancer, Fields, Owner, Peer, Pool};
use crate::limits;
use crate::setting::{Layers, Lookup};
use crate::value::{GAP, Value};

fn is_on(settings: &Layers, name: &str) -> bool {
    settings.lookup(name).get().and_then(Value::flag) == Some(true)
}

/// `ranges` are the keys of the ConfigMap `kubevip`.
pub fn read(balancer: &mut Balancer, instances: &[&Layers], ranges: &[(&str, &Value)]) {
    let announcers: Vec<&Layers> =
        instances.iter().copied().filter(|settings| is_on(settings, "svc_enable")).collect();
    let bgp = announcers.iter().any(|settings| is_on(settings, "bgp_enable"));
    let l2 = announcers.iter().any(|settings| !is_on(settings, "bgp_enable"));
    for (key, value) in ranges.iter().take(limits::ADD_ONS) {
        let Some(("range" | "cidr", namespace)) = key.split_once('-') else {
            balancer.leftovers.extend(
                value
                    .is_on()
                    .then(|| (format!("`{key}` of kube-vip's cloud provider"), value.origin.clone())),
            );
            continue;
        };
        let spans = value
            .text()
            .unwrap_or(GAP)
            .split(',')
            .take(limits::ADD_ONS)
            .map(|span| Value::string(span.trim(), &value.origin));
        let mut pool = Pool { l2, bgp, ..Pool::new(Owner::KubeVip, key, &value.origin, spans.collect()) };
        pool.fields.extend(
            (namespace != "global")
                .then(|| ("namespaceSelector".to_owned(), in_namespaces([namespace].into_iter()))),
        );
        let device = announcers
            .iter()
            .find_map(|settings| Some(settings.lookup("vip_servicesinterface").get()?.text()?.to_owned()));
        pool.fields.extend(device.map(|name| ("interfaces".to_owned(), [name].into())));
        balancer.pools.push(pool);
    }
    // Another allocator's addresses are announced all the same.
    for pool in balancer.pools.iter_mut().filter(|pool| pool.owner == Owner::Cilium && !pool.l2 && !pool.bgp)
    {
        (pool.l2, pool.bgp) = (l2, bgp);
    }
    for settings in announcers {
        let own = settings.lookup("lb_class_name");
        balancer
            .classes
            .push(own.get().and_then(Value::text).unwrap_or("kube-vip.io/kube-vip-class").to_owned());
    }
    instances
        .iter()
        .filter(|settings| is_on(settings, "bgp_enable"))
        .for_each(|settings| peers(balancer, settings));
}

fn peers(balancer: &mut Balancer, settings: &Layers) {
    let get = |name: &str| settings.lookup(name).get().filter(|value| value.is_on()).cloned();
    let local_asn = get("bgp_as").as_ref().map_or(Json::from(65000), scalar);
    let mut add = |at: &Value, parts: [Option<Value>; 3], has_password: bool, is_far: bool| {
        let named = ["address", "asn", "port"]
            .into_iter()
            .zip(parts)
            .filter_map(|(key, part)| Some((key.to_owned(), scalar(&part?))));
        let fields: Fields = named
            .chain(get("bgp_hold_time").map(|time| ("holdTime".to_owned(), scalar(&time))))
            .chain(is_far.then(|| ("ebgpMultihop".to_owned(), true.into())))
            .collect();
        balancer.peers.push(Peer {
            origin: at.origin.clone(),
            local_asn: local_asn.clone(),
            fields,
            has_password,
        });
    };
    if let Some(address) = get("bgp_peeraddress") {
        add(
            &address,
            [Some(address.clone()), get("bgp_peeras"), None],
            get("bgp_peerpass").is_some(),
            is_on(settings, "bgp_multihop"),
        );
    }
    let Some(list) = get("bgp_peers") else { return };
    // Each is ADDRESS:ASN:PASSWORD:MULTIHOP:PORT, with an IPv6 address in brackets.
    for peer in
        list.one_or_many().iter().flat_map(|item| item.text().unwrap_or(GAP).split(',')).take(limits::ADD_ONS)
    {
        let (address, rest) = peer
            .strip_prefix('[')
            .and_then(|peer| peer.split_once("]:"))
            .or(peer.split_once(':'))
            .unwrap_or((peer, ""));
        let part = |n: usize| rest.split(':').nth(n).filter(|part| !part.is_empty());
        let parts =
            [Some(address), part(0), part(3)].map(|part| part.map(|text| Value::string(text, &list.origin)));
        add(&list, parts, part(1).is_some(), part(2) == Some("true"));
    }
}
