//! Cilium's LB-IPAM pools, L2 announcement policies and BGP objects, old and new.

use serde_json::{Value as Json, json};

use super::fields::{
    NAMESPACE_NAME, agreed, note_unread, objects_of, renamed, scalar, selector, selects, title,
};
use crate::balancer::{Balancer, Fields, Owner, Peer, Pool};
use crate::setting::{Layers, Lookup};
use crate::value::{GAP, Value};
use crate::{limits, net};

/// The label by which Cilium's selectors see a Service's namespace.
const SERVICE_NAMESPACE: &str = "io.kubernetes.service.namespace";

pub fn read(balancer: &mut Balancer, objects: &[Value], values: Option<&Layers>) {
    let is_off =
        |path: &str| values.is_some_and(|values| !values.lookup(path).get().is_some_and(Value::is_on));
    let of_kind = |kind: &str| objects_of(objects, "cilium.io", kind);
    let mut policies =
        if is_off("l2announcements.enabled") { Vec::new() } else { of_kind("CiliumL2AnnouncementPolicy") };
    for policy in &policies {
        note_unread(
            balancer,
            &title(policy),
            policy.get("spec").unwrap_or(policy),
            "loadBalancerIPs interfaces nodeSelector serviceSelector",
        );
    }
    policies.retain(|policy| policy.at("spec.loadBalancerIPs").is_some_and(Value::is_on));
    let routed = if is_off("bgpControlPlane.enabled") { Vec::new() } else { bgp(balancer, &of_kind) };
    let limited: Vec<(Option<Json>, &Value)> =
        policies.iter().map(|policy| (selector(policy.at("spec.serviceSelector")), *policy)).collect();

    let objects = of_kind("CiliumLoadBalancerIPPool");
    let owned: Vec<Option<Json>> =
        objects.iter().map(|object| selector(object.at("spec.serviceSelector"))).collect();
    // Bootlace announces whole pools, so a choice of Services carries over only where a pool makes the same one.
    for (_, object) in
        limited.iter().chain(&routed).filter(|(services, _)| services.is_some() && !owned.contains(services))
    {
        balancer.leftovers.push((
            format!("the choice of Services in {}: whole pools are announced", title(object)),
            object.origin_at("metadata.name"),
        ));
    }
    for (object, own) in
        objects.iter().zip(&owned).filter(|(object, _)| !object.at("spec.disabled").is_some_and(Value::is_on))
    {
        let covers =
            |services: &Option<Json>| services.is_none() || services == own || !owned.contains(services);
        let policies: Vec<&Value> =
            limited.iter().filter(|(services, _)| covers(services)).map(|(_, policy)| *policy).collect();
        let mut pool = pool(balancer, object, own.clone());
        (pool.l2, pool.bgp) = (!policies.is_empty(), routed.iter().any(|(services, _)| covers(services)));
        announcers(balancer, &mut pool, &policies);
        for (class, is_served) in
            [("io.cilium/l2-announcer", pool.l2), ("io.cilium/bgp-control-plane", pool.bgp)]
        {
            balancer.classes.extend(is_served.then(|| class.to_owned()));
        }
        balancer.pools.push(pool);
    }
}

fn pool(balancer: &mut Balancer, object: &Value, services: Option<Json>) -> Pool {
    let skips_ends = object.at("spec.allowFirstLastIPs").and_then(Value::flag) == Some(false);
    let block = |block: &Value| {
        let Some(cidr) = block.at("cidr") else {
            let bound = |key: &str| block.at(key).map(|bound| bound.text().unwrap_or(GAP));
            return Value::string(
                &[bound("start"), bound("stop")].into_iter().flatten().collect::<Vec<_>>().join("-"),
                &block.origin,
            );
        };
        // Bootlace skips .0 and .255 by itself.
        let range = cidr
            .text()
            .and_then(net::parse_range)
            .filter(|range| skips_ends && (2..8).contains(&net::host_bits(*range)));
        let inner = range.and_then(|range| {
            Some(format!("{}-{}", net::host(range, 1)?, net::host(range, (1 << net::host_bits(range)) - 2)?))
        });
        inner.map_or(cidr.clone(), |text| Value::string(&text, &cidr.origin))
    };
    let blocks = ["spec.blocks", "spec.cidrs"]
        .iter()
        .filter_map(|key| object.at(key))
        .flat_map(Value::one_or_many)
        .take(limits::ADD_ONS);
    let mut pool = Pool::new(
        Owner::Cilium,
        object.text_at("metadata.name"),
        &object.origin_at("metadata.name"),
        blocks.map(block).collect(),
    );
    note_unread(
        balancer,
        &title(object),
        object.get("spec").unwrap_or(object),
        "blocks cidrs allowFirstLastIPs serviceSelector",
    );
    let Some(mut services) = services else { return pool };
    let mut namespaces = json!({});
    if let Some(name) =
        services.get_mut("matchLabels").and_then(|labels| labels.as_object_mut()?.remove(SERVICE_NAMESPACE))
    {
        namespaces["matchLabels"] = json!({NAMESPACE_NAME: name});
    }
    if let Some(terms) = services.get_mut("matchExpressions").and_then(Json::as_array_mut) {
        let mut moved: Vec<Json> = terms.extract_if(.., |term| term["key"] == SERVICE_NAMESPACE).collect();
        moved.iter_mut().for_each(|term| term["key"] = NAMESPACE_NAME.into());
        namespaces["matchExpressions"] = moved.into();
    }
    if services.to_string().contains("io.kubernetes.service.name\"") {
        // No Service has that label, so such a pool would serve none.
        balancer.leftovers.push((
            format!(
                "the choice of Services by name in {}: they must ask for the pool or an address",
                title(object)
            ),
            object.origin_at("spec.serviceSelector"),
        ));
        pool.fields.insert("autoAssign".into(), false.into());
        services = json!({});
    }
    for (key, mut selector) in [("serviceSelector", services), ("namespaceSelector", namespaces)] {
        selector
            .as_object_mut()
            .into_iter()
            .for_each(|parts| parts.retain(|_, part| *part != json!({}) && *part != json!([])));
        pool.fields.extend((selector != json!({})).then(|| (key.to_owned(), selector)));
    }
    pool
}

/// The nodes and devices that answer for a pool.
fn announcers(balancer: &mut Balancer, pool: &mut Pool, policies: &[&Value]) {
    let Some(first) = policies.first() else { return };
    let devices = |policy: &&Value| {
        let names = policy.items_at("spec.interfaces").iter().map(|name| {
            name.text().unwrap_or(GAP).trim_start_matches('^').trim_end_matches('$').replace("\\.", ".")
        });
        Some(names.collect::<Json>()).filter(|names| *names != json!([]))
    };
    let is_literal = |names: &Json| {
        names
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Json::as_str)
            .all(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c)))
    };
    let nodes = agreed(policies.iter().map(|policy| selector(policy.at("spec.nodeSelector"))));
    let devices = agreed(policies.iter().map(devices))
        .and_then(|names| if names.as_ref().is_none_or(is_literal) { Ok(names) } else { Err(()) });
    for (key, outcome, instead) in [
        ("nodeSelector", nodes, "every node may announce"),
        ("interfaces", devices, "the device on the address's subnet answers"),
    ] {
        match outcome {
            Ok(value) => pool.fields.extend(value.map(|value| (key.to_owned(), value))),
            Err(()) => balancer.leftovers.push((
                format!("`{key}` of {}: {instead}", title(first)),
                first.origin_at(&format!("spec.{key}")),
            )),
        }
    }
}

/// Reads the peers, and returns each choice of Services whose addresses they are told of.
fn bgp<'a>(
    balancer: &mut Balancer,
    of_kind: &dyn Fn(&str) -> Vec<&'a Value>,
) -> Vec<(Option<Json>, &'a Value)> {
    let (configs, advertisements) = (of_kind("CiliumBGPPeerConfig"), of_kind("CiliumBGPAdvertisement"));
    let (mut routed, mut used) = (Vec::new(), vec![false; configs.len()]);
    for cluster in of_kind("CiliumBGPClusterConfig") {
        for instance in cluster.items_at("spec.bgpInstances") {
            note_unread(balancer, &title(cluster), instance, "name localASN peers");
            for entry in instance.items_at("peers").iter().take(limits::ADD_ONS) {
                note_unread(balancer, &title(cluster), entry, "name peerAddress peerASN peerConfigRef");
                let config = configs.iter().position(|config| {
                    config.text_at("metadata.name") == entry.text_at("peerConfigRef.name")
                });
                let spec = config
                    .and_then(|n| {
                        used[n] = true;
                        configs[n].at("spec")
                    })
                    .unwrap_or(entry);
                let options = renamed(
                    spec,
                    &[
                        ("timers.holdTimeSeconds", "holdTime"),
                        ("ebgpMultihop", "ebgpMultihop"),
                        ("transport.peerPort", "port"),
                    ],
                );
                add_peer(balancer, cluster, instance, entry, options, spec.at("authSecretRef").is_some());
                // What is announced is not among the files, so it is taken to be the Services.
                if advertisements.is_empty() && routed.is_empty() {
                    routed.push((None, cluster));
                }
            }
        }
    }
    let configs: Vec<&Value> =
        configs.into_iter().zip(used).filter(|(_, used)| *used).map(|(config, _)| config).collect();
    for config in &configs {
        note_unread(
            balancer,
            &title(config),
            config.get("spec").unwrap_or(config),
            "timers ebgpMultihop transport authSecretRef gracefulRestart families",
        );
    }
    let choices: Vec<&Value> = configs
        .iter()
        .flat_map(|config| config.items_at("spec.families"))
        .filter_map(|family| family.at("advertisements"))
        .take(limits::ADD_ONS)
        .collect();
    for object in
        advertisements.into_iter().filter(|object| choices.iter().any(|choice| selects(choice, object)))
    {
        for entry in object.items_at("spec.advertisements").iter().take(limits::ADD_ONS) {
            attributes(balancer, object, entry.at("attributes"));
            let kinds = entry.items_at("service.addresses").iter().filter_map(Value::text);
            match entry.text_at("advertisementType") {
                "PodCIDR" => balancer.advertises_pods = true,
                "Service" => {
                    for kind in kinds {
                        match kind {
                            "LoadBalancerIP" => routed.extend(
                                entry.at("selector").map(|services| (selector(Some(services)), object)),
                            ),
                            other => balancer.leftovers.push((
                                format!("the routes to each {other} in {}", title(object)),
                                entry.origin.clone(),
                            )),
                        }
                    }
                }
                other => balancer
                    .leftovers
                    .push((format!("the routes of type {other} in {}", title(object)), entry.origin.clone())),
            }
            entry
                .at("service")
                .into_iter()
                .for_each(|service| note_unread(balancer, &title(object), service, "addresses"));
        }
    }
    for policy in of_kind("CiliumBGPPeeringPolicy") {
        for router in policy.items_at("spec.virtualRouters").iter().take(limits::ADD_ONS) {
            note_unread(balancer, &title(policy), router, "localASN exportPodCIDR serviceSelector neighbors");
            balancer.advertises_pods |= router.at("exportPodCIDR").is_some_and(Value::is_on);
            routed.extend(router.at("serviceSelector").map(|services| (selector(Some(services)), policy)));
            for entry in router.items_at("neighbors") {
                note_unread(
                    balancer,
                    &title(policy),
                    entry,
                    "peerAddress peerASN peerPort eBGPMultihopTTL holdTimeSeconds keepAliveTimeSeconds connectRetryTimeSeconds gracefulRestart authSecretRef families",
                );
                let options = renamed(
                    entry,
                    &[
                        ("holdTimeSeconds", "holdTime"),
                        ("eBGPMultihopTTL", "ebgpMultihop"),
                        ("peerPort", "port"),
                    ],
                );
                add_peer(balancer, policy, router, entry, options, entry.at("authSecretRef").is_some());
            }
        }
    }
    for object in of_kind("CiliumBGPNodeConfigOverride") {
        balancer.leftovers.push((title(object), object.origin_at("metadata.name")));
    }
    routed.truncate(limits::ADD_ONS);
    routed
}

fn add_peer(
    balancer: &mut Balancer,
    object: &Value,
    router: &Value,
    entry: &Value,
    mut fields: Fields,
    has_password: bool,
) {
    fields.retain(|key, value| (&**key, value.as_u64()) != ("ebgpMultihop", Some(1)));
    fields.extend(renamed(entry, &[("peerASN", "asn")]));
    fields.extend(
        entry.text_at("peerAddress").split('/').next().map(|address| ("address".to_owned(), address.into())),
    );
    fields.extend(selector(object.at("spec.nodeSelector")).map(|nodes| ("nodeSelector".to_owned(), nodes)));
    balancer.peers.push(Peer {
        origin: entry.origin.clone(),
        local_asn: router.at("localASN").map_or(Json::Null, scalar),
        fields,
        has_password,
    });
}

fn attributes(balancer: &mut Balancer, object: &Value, attributes: Option<&Value>) {
    let Some(attributes) = attributes else { return };
    note_unread(balancer, &title(object), attributes, "communities");
    let communities = ["standard", "large", "wellKnown"]
        .iter()
        .flat_map(|kind| attributes.items_at(&format!("communities.{kind}")));
    balancer.communities.extend(communities.filter_map(Value::text).map(str::to_owned));
}
