//! What `--assume` supplies.

use std::str::FromStr;

use ipnet::IpNet;

use crate::net;
use crate::platform::Platform;
use crate::version::{Product, Versions};

/// One `KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct Assumption(pub(crate) Assumed);

#[derive(Clone, Debug)]
pub(crate) enum Assumed {
    Version(Product, Versions),
    NodeNetwork(Vec<IpNet>),
    Nodes(usize),
    KubeProxy(bool),
    Platform(Platform),
}

impl FromStr for Assumption {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) =
            text.split_once('=').ok_or("write it as KEY=VALUE, such as cilium-version=1.16.5")?;
        let key = key.trim().to_ascii_lowercase().replace(['_', '.'], "-");
        let value = value.trim();
        let assumed = match key.as_str() {
            "node-network" => {
                let ranges = value.split(',').map(|range| net::parse_range(range.trim()));
                Assumed::NodeNetwork(
                    ranges.collect::<Option<_>>().ok_or("give ranges such as 192.168.1.0/24")?,
                )
            }
            "nodes" => Assumed::Nodes(value.parse().map_err(|_| "give the number of nodes")?),
            "kube-proxy" => Assumed::KubeProxy(value.parse().map_err(|_| "give true or false")?),
            "platform" => Assumed::Platform(match value {
                "rke2" => Platform::Rke2,
                "k3s" => Platform::K3s,
                "kubeadm" => Platform::Kubeadm,
                "talos" => Platform::Talos,
                _ => return Err("give rke2, k3s, kubeadm or talos".into()),
            }),
            _ => {
                let name = key.trim_end_matches("-version");
                let name = if matches!(name, "rke2" | "k3s") { "kubernetes" } else { name };
                let product =
                    Product::ALL.into_iter().find(|product| product.name().eq_ignore_ascii_case(name));
                let product = product.ok_or_else(|| {
                    let versions = Product::ALL.map(Product::key).join(", ");
                    format!("the keys are {versions}, rke2-version, k3s-version, node-network, nodes, kube-proxy and platform")
                })?;
                match Versions::parse(value) {
                    Versions::ANY => return Err("give a version such as 1.16.5".into()),
                    versions => Assumed::Version(product, versions),
                }
            }
        };
        Ok(Self(assumed))
    }
}
