//! The nodes, pods, Services and settings that decide a connection's way.

use std::net::IpAddr;

use anyhow::bail;
use bootlace_check::Manifest;
use bootlace_cluster::convert;
use bootlace_model::objects::{Change, Name, Service};
use bootlace_model::policy::path::Network;
use bootlace_model::services::HostPort;
use bootlace_model::settings::{Current, Live, resolve};
use serde_json::{Value, json};

use super::objects::{Objects, converted, items, text};
use super::parties::container_ports;

/// All but the Services and the settings.
pub fn read(objects: &Objects) -> Network {
    let mut network = Network::default();
    for (name, manifest) in objects.of_kind("Node") {
        network.nodes.extend(converted(&manifest.object, convert::node).map(|node| (name.clone(), node)));
    }
    for (name, manifest) in objects.of_kind("Pod") {
        let Some(pod) = converted(&manifest.object, convert::pod) else { continue };
        let ports: Vec<_> = container_ports(&manifest.object).filter_map(host_port).collect();
        if !pod.addresses.is_empty() {
            network.host_ports.extend((!ports.is_empty()).then(|| (name.clone(), ports)));
            network.ipcache.apply_pod(Change::Applied(name.clone(), pod));
        }
    }
    network
}

fn host_port(port: &Value) -> Option<HostPort> {
    let host_ip = text(port, "/hostIP").parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
    let port = json!({
        "hostIp": host_ip,
        "hostPort": port["hostPort"].as_u64().filter(|number| *number != 0)?,
        "containerPort": port["containerPort"],
        "protocol": port["protocol"].as_str().unwrap_or("TCP"),
    });
    serde_json::from_value(port).ok()
}

/// The Services that could answer at this address and port.
pub fn services_at(objects: &Objects, address: IpAddr, port: u16) -> anyhow::Result<Vec<(Name, Service)>> {
    let mut found: Vec<(Name, Service)> = Vec::new();
    for (name, manifest) in objects.of_kind("Service") {
        let spec = &manifest.object["spec"];
        let Some(service) = converted(&manifest.object, convert::service) else {
            let mut asked_for = items(&spec["externalIPs"]).iter().chain([&spec["loadBalancerIP"]]);
            if spec["clusterIP"].is_null() && asked_for.any(|ip| *ip == address.to_string()) {
                bail!(
                    "{address} is Service {name}, and {} does not tell its backends; name the workload behind it",
                    manifest.place
                );
            }
            continue;
        };
        let mut addresses =
            service.cluster_ips.iter().chain(&service.load_balancer_ips).chain(&service.external_ips);
        let answers = addresses.any(|own| *own == address)
            || service.ports.iter().any(|own| own.node_port == Some(port));
        if answers && found.last().is_none_or(|(last, _)| last != name) {
            objects.agreed("Service", name, |version| converted(version, convert::service))?;
            found.push((name.clone(), service));
        }
    }
    Ok(found)
}

pub fn add_services(
    objects: &Objects,
    network: &mut Network,
    address: IpAddr,
    port: u16,
) -> anyhow::Result<()> {
    network.services = services_at(objects, address, port)?;
    for (name, manifest) in objects.of_kind("EndpointSlice") {
        let read = |version: &Value| converted(version, convert::slice);
        if let Some(slice) = read(&manifest.object)
            && network.services.iter().any(|(service, _)| *service == slice.service)
        {
            objects.agreed("EndpointSlice", name, read)?;
            network.slices.push((name.clone(), slice));
        }
    }
    Ok(())
}

/// For rules that name Services. It comes after the paths are traced, which go by the Services at one address.
pub fn add_all_services(objects: &Objects, network: &mut Network) {
    let service = |(name, manifest): (&Name, &Manifest)| {
        let mut object = manifest.object.clone();
        // A manifest has no address yet.
        object.get_mut("spec")?.as_object_mut()?.entry("clusterIP").or_insert("None".into());
        Some((name.clone(), converted(&object, convert::service)?))
    };
    let slice = |(name, manifest): (&Name, &Manifest)| {
        Some((name.clone(), converted(&manifest.object, convert::slice)?))
    };
    network.services = objects.of_kind("Service").filter_map(service).collect();
    network.slices = objects.of_kind("EndpointSlice").filter_map(slice).collect();
}

/// The agents' settings, if their Pods or their DaemonSet are among the objects. They count as listed if their
/// ConfigMap is there too.
pub fn settings(objects: &Objects) -> Option<Current> {
    let (_, json) = settings_variable(objects)?;
    let config_map =
        settings_config_map(objects).and_then(|name| objects.versions("ConfigMap", &name).first());
    let data = config_map.map(|it| serde_json::from_value(it.object["data"].clone()).unwrap_or_default());
    Some(resolve(json, data.as_ref().map_or(Live::Unlisted, Live::Listed), None).0)
}

/// Where the agents' live values are.
pub fn settings_config_map(objects: &Objects) -> Option<Name> {
    let (namespace, json) = settings_variable(objects)?;
    let name = resolve(json, Live::Unlisted, None).0.settings.settings_config_map;
    (!name.is_empty()).then(|| Name::new(namespace, &name))
}

/// The agents' namespace, and their `BOOTLACE_SETTINGS`.
fn settings_variable(objects: &Objects) -> Option<(&str, &str)> {
    let pods = objects.of_kind("Pod").map(|(name, manifest)| (name, &manifest.object));
    let pods = pods.filter(|(_, pod)| text(pod, "/metadata/ownerReferences/0/name") == "bootlace");
    let sets = objects.of_kind("DaemonSet").filter(|(name, _)| &*name.name == "bootlace");
    let templates = sets.map(|(name, manifest)| (name, &manifest.object["spec"]["template"]));
    pods.chain(templates).find_map(|(name, pod)| {
        let mut variables = items(&pod["spec"]["containers"]).iter().flat_map(|it| items(&it["env"]));
        let variable = variables.find(|variable| variable["name"] == "BOOTLACE_SETTINGS")?;
        Some((&*name.namespace, text(variable, "/value")))
    })
}
