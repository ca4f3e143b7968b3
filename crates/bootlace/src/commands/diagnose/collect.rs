//! Reads a live cluster into a snapshot. It only ever gets and lists, and never a Secret.

use std::time::Duration;

use anyhow::Context;
use bootlace_check::doctor::{LogSource, Snapshot};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, LogParams};
use kube::core::{ApiResource, GroupVersionKind, Request};
use kube::{Api, Client};
use serde_json::Value;
use tokio::time::timeout;

const PAGE_TIMEOUT: Duration = Duration::from_secs(20);
/// Logs come from the kubelets, which a broken network may hide from the API server.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);

/// A kind, its path, and a field selector. A kind that the server does not have is passed over.
type List<'a> = (&'a str, &'a str, &'a str);

const LISTS: [List; 16] = [
    ("DaemonSet", "/apis/apps/v1/daemonsets", ""),
    ("Deployment", "/apis/apps/v1/namespaces/kube-system/deployments", ""),
    ("Pod", "/api/v1/pods", "status.phase!=Succeeded"),
    ("Event", "/api/v1/events", "type=Warning"),
    ("Service", "/api/v1/services", ""),
    ("EndpointSlice", "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices", ""),
    ("ServiceCIDR", "/apis/networking.k8s.io/v1/servicecidrs", ""),
    ("ConfigMap", "/api/v1/namespaces/kube-system/configmaps", "metadata.name=kubeadm-config"),
    ("ConfigMap", "/api/v1/namespaces/kube-system/configmaps", "metadata.name=kube-proxy"),
    ("ConfigMap", "/api/v1/namespaces/kube-system/configmaps", "metadata.name=kubevip"),
    ("ConfigMap", "/api/v1/namespaces/metallb-system/configmaps", "metadata.name=config"),
    ("ConfigMap", "/api/v1/configmaps", "metadata.name=kube-flannel-cfg"),
    ("HelmChart", "/apis/helm.cattle.io/v1/helmcharts", ""),
    ("HelmChartConfig", "/apis/helm.cattle.io/v1/helmchartconfigs", ""),
    ("HelmRelease", "/apis/helm.toolkit.fluxcd.io/v2/helmreleases", ""),
    ("Installation", "/apis/operator.tigera.io/v1/installations", ""),
];

/// An API group, its versions from the newest, and kinds in it.
type Group<'a> = (&'a str, &'a [&'a str], &'a str);

const BALANCERS: [Group; 2] = [
    (
        "cilium.io",
        &["v2", "v2alpha1"],
        "CiliumLoadBalancerIPPool CiliumL2AnnouncementPolicy CiliumBGPClusterConfig CiliumBGPPeerConfig \
  CiliumBGPAdvertisement CiliumBGPNodeConfigOverride CiliumBGPPeeringPolicy",
    ),
    (
        "metallb.io",
        &["v1beta2", "v1beta1"],
        "IPAddressPool L2Advertisement BGPAdvertisement BGPPeer Community",
    ),
];

/// What only `migrate` reads.
const POLICIES: [Group; 5] = [
    (
        "cilium.io",
        &["v2", "v2alpha1"],
        "CiliumNetworkPolicy CiliumClusterwideNetworkPolicy CiliumEgressGatewayPolicy CiliumLocalRedirectPolicy \
  CiliumEnvoyConfig CiliumClusterwideEnvoyConfig CiliumNodeConfig",
    ),
    ("crd.projectcalico.org", &["v1"], "NetworkPolicy GlobalNetworkPolicy BGPPeer HostEndpoint"),
    (
        "policy.networking.k8s.io",
        &["v1alpha2", "v1alpha1"],
        "ClusterNetworkPolicy AdminNetworkPolicy BaselineAdminNetworkPolicy",
    ),
    ("gateway.networking.k8s.io", &["v1", "v1beta1"], "Gateway"),
    ("networking.k8s.io", &["v1"], "Ingress"),
];

/// The objects that `doctor` and `migrate` both read. `namespace` is where Cilium is, if its DaemonSet does not tell.
pub async fn objects(
    client: &Client,
    namespace: Option<&str>,
    snapshot: &mut Snapshot,
) -> anyhow::Result<()> {
    list(client, ("Node", "/api/v1/nodes", ""), snapshot).await.context("cannot list the nodes")?;
    for what in LISTS {
        list_or_note(client, what, snapshot).await;
    }
    let namespace = namespace.or(snapshot.cilium_namespace()).unwrap_or("kube-system").to_owned();
    let config_maps = format!("/api/v1/namespaces/{namespace}/configmaps");
    list_or_note(client, ("ConfigMap", &config_maps, "metadata.name=cilium-config"), snapshot).await;
    if namespace != "kube-system" {
        list_or_note(
            client,
            ("Deployment", &format!("/apis/apps/v1/namespaces/{namespace}/deployments"), ""),
            snapshot,
        )
        .await;
    }

    groups(client, &BALANCERS, snapshot).await;
    Ok(())
}

pub async fn policies(client: &Client, snapshot: &mut Snapshot) {
    groups(client, &POLICIES, snapshot).await;
}

async fn groups(client: &Client, groups: &[Group<'_>], snapshot: &mut Snapshot) {
    for (group, versions, kinds) in groups {
        for kind in kinds.split_whitespace() {
            let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
            for version in *versions {
                if list_or_note(client, (kind, &format!("/apis/{group}/{version}/{plural}"), ""), snapshot)
                    .await
                {
                    break;
                }
            }
        }
    }
}

pub async fn logs(client: &Client, snapshot: &mut Snapshot) {
    let wanted = snapshot.wanted_logs();
    let mut failures = Vec::new();
    for (source, log) in wanted.iter().zip(join_all(wanted.iter().map(|source| log(client, source))).await) {
        match log {
            Ok(text) => snapshot.add_log(source, &text),
            Err(error) => failures.push((source, error)),
        }
    }
    if let Some((source, error)) = failures.first() {
        let others =
            if failures.len() > 1 { format!(" and {} more", failures.len() - 1) } else { String::new() };
        snapshot.add_gap(&format!("the log of {}{others}", source.pod), &error.root_cause().to_string());
    }
}

/// Whether the server has the kind.
async fn list_or_note(client: &Client, what: List<'_>, snapshot: &mut Snapshot) -> bool {
    let Err(error) = list(client, what, snapshot).await else { return true };
    let exists = !matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404);
    if exists {
        snapshot.add_gap(&format!("the {}s", what.0), &error.root_cause().to_string());
    }
    exists
}

async fn list(
    client: &Client,
    (kind, path, fields): List<'_>,
    snapshot: &mut Snapshot,
) -> anyhow::Result<()> {
    let mut params = ListParams::default().fields(fields).limit(500);
    loop {
        let request = client.request::<Value>(Request::new(path).list(&params)?);
        let mut page = timeout(PAGE_TIMEOUT, request).await.context("the API server does not answer")??;
        if let Some(Value::Array(items)) = page.get_mut("items").map(Value::take) {
            items.into_iter().for_each(|item| snapshot.add_object(kind, item));
        }
        match page["metadata"]["continue"].as_str().filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(token),
            None => break,
        }
    }
    snapshot.mark_listed(kind);
    Ok(())
}

async fn log(client: &Client, source: &LogSource) -> anyhow::Result<String> {
    let params = LogParams {
        container: Some(source.container.clone()),
        previous: source.previous,
        tail_lines: Some(200),
        limit_bytes: Some(1 << 18),
        ..LogParams::default()
    };
    let pods: Api<Pod> = Api::namespaced(client.clone(), &source.namespace);
    Ok(timeout(LOG_TIMEOUT, pods.logs(&source.pod, &params))
        .await
        .map_err(|_| anyhow::anyhow!("its kubelet does not answer"))??)
}
