//! The cluster CIDR, from which all nodes' pod CIDRs are taken.
//!
//! No API holds it, so it is read from the control plane's own configuration. That is only a hint: what cannot
//! be read is left out, and is no flaw.

use bootlace_model::objects::Pod;
use ipnet::IpNet;
use serde::Deserialize;

use super::{Converted, Metadata, parse_range, pod, read, split_list};

/// Tenants cannot create objects here, so they cannot name a range.
pub const TRUSTED_NAMESPACE: &str = "kube-system";
const FLAG: &str = "--cluster-cidr";
const SHORTEST_PREFIX: u8 = 8;
/// k3s and RKE2 take the one of their first node's family.
const RANCHER_DEFAULTS: &str = "10.42.0.0/16,fd00:42::/56";

/// What a Pod means to an agent.
#[derive(Debug, PartialEq)]
pub enum PodRole {
    Networked(Pod),
    /// With its `--cluster-cidr`.
    ControllerManager(Vec<IpNet>),
}

pub fn pod_role(json: &str) -> Option<Converted<PodRole>> {
    let Converted { name, version, object } = pod(json)?;
    let is_candidate = &*name.namespace == TRUSTED_NAMESPACE && name.name.contains("controller-manager");
    let object = match object {
        None if is_candidate => of_containers(json).map(PodRole::ControllerManager),
        networked => networked.map(PodRole::Networked),
    };
    Some(Converted { name, version, object })
}

fn of_containers(json: &str) -> Option<Vec<IpNet>> {
    #[derive(Deserialize)]
    struct Wire {
        spec: Spec,
    }
    #[derive(Deserialize)]
    struct Spec {
        containers: Vec<Container>,
    }
    #[derive(Deserialize)]
    struct Container {
        command: Option<Vec<String>>,
        args: Option<Vec<String>>,
    }
    let Wire { spec } = serde_json::from_str(json).ok()?;
    let arguments = spec.containers.iter().flat_map(|one| one.command.iter().chain(&one.args).flatten());
    Some(flag_values(arguments).flat_map(ranges).collect())
}

/// From the ConfigMap `kubeadm-config`.
pub fn kubeadm_config(json: &str) -> Option<Converted<Vec<IpNet>>> {
    #[derive(Deserialize)]
    struct Wire {
        metadata: Metadata,
        data: Data,
    }
    #[derive(Deserialize)]
    struct Data {
        #[serde(rename = "ClusterConfiguration")]
        yaml: String,
    }
    #[derive(Deserialize)]
    struct ClusterConfiguration {
        networking: Networking,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Networking {
        pod_subnet: String,
    }
    let convert = |Wire { metadata, data }| {
        let config = serde_saphyr::from_str::<ClusterConfiguration>(&data.yaml).ok();
        metadata.with(Some(config.iter().flat_map(|config| ranges(&config.networking.pod_subnet)).collect()))
    };
    read(json, convert, |_, _| Vec::new())
}

/// From a Node's annotation `k3s.io/node-args` or `rke2.io/node-args`. That holds the config file's settings as
/// flags too, and no environment variable sets this one.
pub(super) fn of_node_args(annotation: &str) -> Vec<IpNet> {
    let arguments: Vec<String> = serde_json::from_str(annotation).unwrap_or_default();
    if arguments
        .iter()
        .find(|word| matches!(word.as_str(), "server" | "agent"))
        .is_none_or(|role| role != "server")
    {
        return Vec::new();
    }
    let mut values = flag_values(arguments.iter()).peekable();
    let defaults = values.peek().is_none().then_some(RANCHER_DEFAULTS);
    values.chain(defaults).flat_map(ranges).collect()
}

/// Any argument may be a whole script for `sh -c`.
fn flag_values<'a>(arguments: impl Iterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    let ends_a_word = |letter: char| letter.is_whitespace() || r#"="'\;&|"#.contains(letter);
    let mut words = arguments.flat_map(move |text| text.split(ends_a_word)).filter(|word| !word.is_empty());
    std::iter::from_fn(move || words.find(|word| *word == FLAG).and_then(|_| words.next()))
}

fn ranges(list: &str) -> impl Iterator<Item = IpNet> {
    let readable = split_list(Some(list)).filter_map(|text| parse_range(text.trim()));
    readable.filter(|range| range.prefix_len() >= SHORTEST_PREFIX)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::node;
    use super::*;

    const BOTH: &str = "10.244.0.0/16,fd00:10::/56";

    fn text(ranges: &[IpNet]) -> String {
        Vec::from_iter(ranges.iter().map(IpNet::to_string)).join(",")
    }

    fn of_pod(namespace: &str, name: &str, container: &Value) -> String {
        let spec = json!({"hostNetwork": true, "containers": [{"name": "sidecar"}, container]});
        let pod = json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec});
        match pod_role(&pod.to_string()).unwrap().object {
            Some(PodRole::ControllerManager(ranges)) => text(&ranges),
            _ => String::new(),
        }
    }

    #[test]
    fn the_controller_managers_flag_is_found_however_it_is_written() {
        let script = |flag: String| json!({"command": ["sh", "-c", format!("exec kcm {flag}; echo done")]});
        for (container, expected) in [
            (json!({"command": ["kcm", format!("--cluster-cidr={BOTH}"), "--v=2"]}), BOTH),
            (json!({"command": ["kcm", "--cluster-cidr"], "args": [BOTH]}), BOTH),
            (script(format!("--cluster-cidr={BOTH}")), BOTH),
            (script(format!("\\\n  --cluster-cidr \\\n '{BOTH}'")), BOTH),
            (script(format!("\"--cluster-cidr={BOTH}\"")), BOTH),
            (json!({"args": ["--cluster-cidr=0.0.0.0/0,8.0.0.0/7,::/0,x,10.1.2.3/8"]}), "10.0.0.0/8"),
            (json!({"args": ["--cluster-cidr=$(RANGE)", "--service-cluster-ip-range=10.96.0.0/12"]}), ""),
            (json!({"args": ["--cluster-cidr=", "--service-cluster-ip-range", "10.96.0.0/12"]}), ""),
            (json!({"args": ["--cluster-cidr"]}), ""),
            (json!({"args": 3}), ""),
        ] {
            assert_eq!(
                of_pod("kube-system", "kube-controller-manager-n1", &container),
                expected,
                "{container}"
            );
        }
    }

    #[test]
    fn no_other_pod_is_believed() {
        let container = json!({"command": ["kube-controller-manager", "--cluster-cidr", BOTH]});
        assert_eq!(of_pod("tenant", "kube-controller-manager-n1", &container), "");
        assert_eq!(of_pod("kube-system", "kube-proxy-n1", &container), "");
    }

    #[test]
    fn kubeadm_names_a_pod_subnet_or_nothing() {
        for (yaml, expected) in [
            (
                &*format!("kind: ClusterConfiguration\nnetworking:\n  dnsDomain: a\n  podSubnet: {BOTH}\n"),
                BOTH,
            ),
            ("networking: {podSubnet: '10.244.0.0/16, fd00:10::/56'}", BOTH),
            ("networking:\n  serviceSubnet: 10.96.0.0/12\n", ""),
            ("networking: {podSubnet: 0.0.0.0/0}", ""),
            ("networking: [", ""),
        ] {
            let map = json!({"metadata": {"name": "kubeadm-config"}, "data": {"ClusterConfiguration": yaml}});
            assert_eq!(text(&kubeadm_config(&map.to_string()).unwrap().object.unwrap()), expected, "{yaml}");
        }
        assert_eq!(kubeadm_config(r#"{"metadata": {"name": "a"}}"#).unwrap().object, Some(Vec::new()));
    }

    #[test]
    fn a_k3s_or_rke2_server_has_its_flags_or_the_defaults() {
        for (arguments, expected) in [
            (json!(["server", "--cluster-cidr", BOTH]), BOTH),
            (
                json!([
                    "--debug",
                    "server",
                    "--cluster-cidr",
                    "10.244.0.0/16",
                    "--cluster-cidr=fd00:10::/56"
                ]),
                BOTH,
            ),
            (json!(["server", "--node-name", "agent"]), "10.42.0.0/16,fd00:42::/56"),
            (json!(["server", "--cluster-cidr", "0.0.0.0/0"]), ""),
            (json!(["agent", "--node-name", "server", "--cluster-cidr", BOTH]), ""),
            (json!("server"), ""),
        ] {
            for key in ["k3s.io/node-args", "rke2.io/node-args"] {
                let json = json!({"metadata": {"annotations": {key: arguments.to_string()}}});
                let node = node(&json.to_string()).unwrap().object.unwrap();
                assert_eq!((&*text(&node.cluster_cidrs), node.flaws.len()), (expected, 0), "{arguments}");
            }
        }
    }
}
