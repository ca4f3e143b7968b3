//! Pools, BGP peers and classes.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use serde_json::{Value as Json, json};

use super::sheet::{Migration, place};
use crate::balancer::{self, Balancer, Fields, Owner, Peer, Pool};
use crate::finding::{count, quoted, some_of};
use crate::plan::Plan;
use crate::schema;
use crate::setting::why_unknown;
use crate::value::{Origin, Value};

pub fn migrate(sheet: &mut Migration, plan: &Plan) {
    let balancer = &plan.balancer;
    peers(sheet, balancer);
    let has_peers = !sheet.values["bgp"]["peers"].is_null();
    if !has_peers && sheet.values["vip"]["announce"] == "bgp" {
        sheet.remove("vip");
        sheet.steps.push("Set `vip` yourself, once `bgp` has a peer to announce it to.".into());
    }
    // Of an object that several overlays define, one is taken.
    let mut seen = HashSet::new();
    let pools: Vec<Json> = balancer
        .pools
        .iter()
        .filter(|pool| seen.insert((pool.owner, &pool.name)))
        .flat_map(|own| pool(sheet, own, has_peers))
        .collect();
    if !pools.is_empty() {
        *sheet.slot("loadBalancer.pools") = pools.into();
        let classes: BTreeSet<&str> =
            balancer.classes.iter().map(String::as_str).filter(|class| !class.is_empty()).collect();
        if !classes.is_empty() {
            sheet.carried.push(format!("Services of the class {}", some_of(&Vec::from_iter(&classes))));
            *sheet.slot("loadBalancer.classes") = classes.into_iter().collect();
        }
        if plan.servicelb.is_true() {
            sheet.steps.push("Disable k3s's ServiceLB, which would overwrite the addresses.".into());
        }
    }
    pins(sheet, balancer);
    sheet.losses.extend(
        balancer.leftovers.iter().map(|(what, origin)| format!("No equivalent of {what}{}.", place(origin))),
    );
}

/// The fields that the chart takes. The others are named.
fn accepted(
    sheet: &mut Migration,
    fields: &Fields,
    definition: &str,
    owner: &str,
    origin: &Origin,
) -> Fields {
    let is_known =
        |value: &Json| why_unknown(&Value::string(&value.to_string().replace('{', " "), origin)).is_none();
    let (taken, refused): (Vec<_>, Vec<_>) = fields.clone().into_iter().partition(|(key, value)| {
        is_known(value) && schema::accepts(&schema::definition(definition)["properties"][key], value)
    });
    sheet.steps.extend(refused.iter().map(|(key, _)| {
        format!(
            "Set `{key}` of {owner} yourself: its value{} is not known, or not one that the chart takes.",
            place(origin)
        )
    }));
    taken.into_iter().collect()
}

/// The entries of `loadBalancer.pools` for one pool.
fn pool(sheet: &mut Migration, pool: &Pool, has_peers: bool) -> Vec<Json> {
    let title = format!("{}'s pool {}", pool.owner.name(), quoted(&pool.name));
    let is_usable = |text: &str| {
        balancer::span(text).is_some_and(|span| {
            !span.start().is_unspecified() && !span.start().is_loopback() && !span.end().is_multicast()
        }) && schema::accepts(schema::definition("span"), &text.into())
    };
    let (usable, other): (Vec<&Value>, Vec<&Value>) =
        pool.addresses.iter().partition(|written| written.text().is_some_and(is_usable));
    if let Some(origin) =
        other.first().map(|written| &written.origin).or(usable.is_empty().then_some(&pool.origin))
    {
        sheet.steps.push(format!("Add the addresses of {title}{} to `loadBalancer.pools` yourself: they are filled in later, or cannot be read.", place(origin)));
    }
    let addresses: Vec<&str> = usable.into_iter().filter_map(Value::text).collect();
    if addresses.is_empty() {
        return Vec::new();
    }
    let shown = some_of(&addresses);
    if pool.bgp && !pool.l2 && !has_peers {
        sheet.steps.push(format!(
            "Add {title}, {shown}, with `announce: bgp` once `bgp` has a peer: ARP would not reach it."
        ));
        return Vec::new();
    }
    let mut fields = accepted(sheet, &pool.fields, "pool", &title, &pool.origin);
    let how = match (pool.l2, pool.bgp && has_peers) {
        (true, true) => Some(("both", "ARP and BGP")),
        (false, true) => Some(("bgp", "BGP")),
        _ => None,
    };
    if !pool.l2 && !pool.bgp {
        sheet.losses.push(format!(
            "{title}, {shown}, will be announced by ARP, which nothing that was read does today{}.",
            place(&pool.origin)
        ));
    }
    let kept: Vec<String> = fields.keys().map(|key| format!("`{key}`")).collect();
    let with = if kept.is_empty() { String::new() } else { format!(", with its {}", some_of(&kept)) };
    sheet
        .carried
        .push(format!("{title}, {shown}, announced by {}{with}", how.map_or("ARP", |(_, words)| words)));
    fields.extend(how.map(|(announce, _)| ("announce".to_owned(), announce.into())));
    // Only MetalLB's Services ask for a pool by its name.
    if fields.is_empty() && pool.owner != Owner::MetalLb {
        return addresses.into_iter().map(Json::from).collect();
    }
    fields.extend((!pool.name.is_empty()).then(|| ("name".to_owned(), pool.name.as_str().into())));
    fields.insert("addresses".into(), addresses.into());
    vec![fields.into()]
}

fn peers(sheet: &mut Migration, balancer: &Balancer) {
    let (mut local, mut entries): (Option<u64>, Vec<Json>) = (None, Vec::new());
    for Peer { origin, local_asn, fields, has_password } in &balancer.peers {
        let mut entry = Json::from(accepted(sheet, fields, "router", "a BGP peer", origin));
        let asn = local_asn.as_u64().filter(|asn| (1..=u32::MAX.into()).contains(asn));
        let (Some(asn), Some(address)) = (
            asn,
            entry["address"]
                .as_str()
                .filter(|address| address.parse::<IpAddr>().is_ok() && !entry["asn"].is_null())
                .map(str::to_owned),
        ) else {
            sheet.steps.push(format!(
                "Add the BGP peer{} to `bgp.peers` yourself: its address or an ASN is not known.",
                place(origin)
            ));
            continue;
        };
        if *local.get_or_insert(asn) != asn {
            sheet.losses.push(format!(
                "All nodes have one ASN, so the session with {address} as AS {asn}{} is left out.",
                place(origin)
            ));
            continue;
        }
        if *has_password {
            let secret = format!(
                "bgp-{}",
                address.replace([':', '.'], "-").trim_end_matches('-').to_ascii_lowercase()
            );
            sheet.steps.push(format!("Put the password for {address}{} in the Secret `{secret}`, under `password`, in the chart's namespace.", place(origin)));
            entry["passwordSecret"] = secret.into();
        }
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    let Some(local) = local else { return };
    let routers: Vec<String> = entries
        .iter()
        .map(|entry| format!("{} (AS {})", entry["address"].as_str().unwrap_or(""), entry["asn"]))
        .collect();
    sheet.carried.push(format!(
        "BGP as AS {local}, with {}{}",
        some_of(&routers),
        if balancer.advertises_pods { ", and the pod CIDRs" } else { "" }
    ));
    *sheet.slot("bgp") = json!({"localASN": local, "peers": entries});
    if balancer.advertises_pods {
        *sheet.slot("bgp.advertisePodCIDR") = true.into();
    }
    let is_taken = |community: &&String| {
        schema::of("bgp.communities").is_some_and(|schema| schema::accepts(schema, &json!([community])))
    };
    let (taken, refused): (BTreeSet<&String>, BTreeSet<&String>) =
        balancer.communities.iter().take(100).partition(is_taken);
    sheet.losses.extend(
        refused.iter().map(|community| format!("No equivalent of the BGP community {}.", quoted(community))),
    );
    if !taken.is_empty() {
        sheet
            .losses
            .push("BGP communities go on all routes, not just on those of their advertisement.".into());
        *sheet.slot("bgp.communities") = taken.into_iter().map(String::as_str).collect();
    }
}

/// Services keep their annotations, and their addresses too if a pool holds them.
fn pins(sheet: &mut Migration, balancer: &Balancer) {
    let spans: Vec<_> = balancer
        .pools
        .iter()
        .flat_map(Pool::spans)
        .map(|(span, _)| span)
        .take(crate::limits::ADD_ONS)
        .collect();
    let is_all_known = balancer.pools.iter().all(|pool| pool.spans().count() == pool.addresses.len());
    let known = balancer
        .pins
        .iter()
        .filter_map(|(service, written)| Some((service, written.text()?.parse::<IpAddr>().ok()?)));
    let (kept, outside): (Vec<_>, Vec<_>) =
        known.partition(|(_, address)| !is_all_known || spans.iter().any(|span| span.contains(address)));
    let names = |pins: &[(&String, IpAddr)]| {
        some_of(&pins.iter().map(|(service, address)| format!("{address} for {service}")).collect::<Vec<_>>())
    };
    if !kept.is_empty() {
        sheet.carried.push(format!("{} by annotation: {}", count(kept.len(), "pinned IP"), names(&kept)));
    }
    if !outside.is_empty() {
        sheet.steps.push(format!(
            "Add a pool for the addresses that Services ask for outside every pool: {}.",
            names(&outside)
        ));
    }
}
