//! What the values' types cannot express.

use super::values::{RoutingMode, Settings};
use crate::net::{Family, is_routable};

const MAX_FLOW_BUFFER: u32 = (1 << 20) - 1;

pub struct Violation {
    /// The values to take back, as dotted paths.
    pub keys: Vec<&'static str>,
    pub message: String,
    pub fix: String,
}

/// The first rule that the settings break. The defaults of a violation's keys always satisfy its rule.
pub fn check(settings: &Settings) -> Result<(), Violation> {
    check_numbers(settings)?;
    check_routing(settings)?;
    check_pools(settings)?;
    check_bgp(settings)?;
    for (key, path) in [("cni.binPath", &settings.cni.bin_path), ("cni.confPath", &settings.cni.conf_path)] {
        if !path.starts_with('/') {
            return refuse(key, format!("is {path:?}"), "give an absolute path");
        }
    }
    Ok(())
}

fn refuse(key: &'static str, fault: impl AsRef<str>, fix: impl Into<String>) -> Result<(), Violation> {
    Err(Violation { keys: vec![key], message: format!("{key} {}", fault.as_ref()), fix: fix.into() })
}

fn check_numbers(settings: &Settings) -> Result<(), Violation> {
    let Settings { hubble, bpf, .. } = settings;
    for (key, port) in [
        ("k8sServicePort", settings.k8s_service_port),
        ("tunnelPort", Some(settings.tunnel_port)),
        ("healthPort", Some(settings.health_port)),
        ("encryption.port", Some(settings.encryption.port)),
        ("hubble.port", Some(hubble.port)),
        ("hubble.metrics.port", Some(hubble.metrics.port)),
    ] {
        if port == Some(0) {
            return refuse(key, "is 0", "use a port from 1 to 65535");
        }
    }
    for (key, capacity) in [
        ("bpf.flows", bpf.flows),
        ("bpf.frontends", bpf.frontends),
        ("bpf.backends", bpf.backends),
        ("bpf.affinity", bpf.affinity),
        ("bpf.sourceRanges", bpf.source_ranges),
        ("bpf.ranges", bpf.ranges),
        ("bpf.pods", bpf.pods),
        ("bpf.fragments", bpf.fragments),
        ("bpf.policy", bpf.policy),
    ] {
        if capacity == 0 {
            return refuse(key, "is 0", "give the map at least one entry");
        }
    }
    if !(1..=MAX_FLOW_BUFFER).contains(&hubble.event_buffer_capacity) {
        let fault = format!("is {}", hubble.event_buffer_capacity);
        return refuse("hubble.eventBufferCapacity", fault, format!("use 1 to {MAX_FLOW_BUFFER}"));
    }
    if settings.mtu != 0 && !(576..=65_535).contains(&settings.mtu) {
        let fix = "use 576 to 65535, or 0 to take it from the routes";
        return refuse("MTU", format!("is {}", settings.mtu), fix);
    }
    Ok(())
}

fn check_routing(settings: &Settings) -> Result<(), Violation> {
    if settings.auto_direct_node_routes && settings.routing_mode != RoutingMode::Native {
        return refuse("autoDirectNodeRoutes", "needs routingMode: native", "set that, or turn it off");
    }
    for (key, family, range) in [
        ("ipv4NativeRoutingCIDR", Family::V4, settings.ipv4_native_routing_cidr),
        ("ipv6NativeRoutingCIDR", Family::V6, settings.ipv6_native_routing_cidr),
    ] {
        if let Some(range) = range.filter(|range| !family.has(range.addr())) {
            return refuse(key, format!("is {range}"), format!("give an {family} range"));
        }
    }
    if let Some(range) = settings.encryption.pod_cidrs.iter().find(|range| range.prefix_len() < 8) {
        let fault = format!("has {range}, which would cut the nodes off");
        return refuse("encryption.podCIDRs", fault, "give the pods' ranges alone");
    }
    Ok(())
}

fn check_bgp(Settings { bgp, .. }: &Settings) -> Result<(), Violation> {
    if bgp.local_asn == 0 && !bgp.peers.is_empty() {
        let (message, fix) =
            ("bgp.peers needs bgp.localASN".into(), "set it to the nodes' own AS number".into());
        return Err(Violation { keys: vec!["bgp.localASN", "bgp.peers"], message, fix });
    }
    for peer in &bgp.peers {
        let is_a_name = peer.password_secret.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        let (fault, fix) = match peer.address {
            address if !is_routable(address) => {
                ("is no unicast address beyond link scope", "give the router's own")
            }
            _ if peer.asn == 0 || peer.port == 0 => ("has an asn or a port of 0", "give the router's"),
            _ if !is_a_name => {
                ("has a passwordSecret that is no name", "give a Secret's name, not the password")
            }
            _ => continue,
        };
        return refuse("bgp.peers", format!("has {}, which {fault}", peer.address), fix);
    }
    Ok(())
}

fn check_pools(settings: &Settings) -> Result<(), Violation> {
    let pools = &settings.load_balancer.pools;
    for (pool, other) in pools.iter().flat_map(|pool| pools.iter().map(move |other| (pool, other))) {
        if pool.name < other.name && other.addresses.iter().any(|span| pool.overlaps(*span)) {
            let fault = format!("has addresses in both {:?} and {:?}", pool.name, other.name);
            return refuse("loadBalancer.pools", fault, "give each address to one pool");
        }
    }
    let mut ends = pools.spans().flat_map(|span| [span.first, span.last]);
    if let Some(end) = ends.find(|end| !is_routable(*end)) {
        let fix = "give free unicast addresses of the nodes' network";
        return refuse("loadBalancer.pools", format!("includes {end}"), fix);
    }
    for (family, mask_key) in [(Family::V4, "ipam.ipv4MaskSize"), (Family::V6, "ipam.ipv6MaskSize")] {
        let mut pools = settings.ipam.pool.iter().filter(|pool| family.has(pool.addr()));
        let Some(pool) = pools.next() else { continue };
        if pools.next().is_some() {
            return refuse("ipam.pool", format!("has two {family} ranges"), "give one for each family");
        }
        let (size, longest) = (settings.ipam.mask_size(family), pool.max_prefix_len() - 2);
        if !(pool.prefix_len()..=longest).contains(&size) {
            // Both are taken back: a Node's podCIDRs are permanent, so none may come from half of an edit.
            return Err(Violation {
                keys: vec!["ipam.pool", mask_key],
                message: format!("ipam.pool {pool} cannot be cut into /{size} pod CIDRs"),
                fix: format!("use an {mask_key} from {} to {longest}", pool.prefix_len()),
            });
        }
    }
    Ok(())
}
