//! The plugin as runtimes call it, and the addresses that it hands out. These tests have n3 to themselves.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Node, Pod, Run, items, wait_for};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::clusters::TUNNEL;
use crate::support::*;

const TRY_AGAIN_LATER: u64 = 11;
const NOT_AVAILABLE: u64 = 50;

#[test]
fn add_check_and_del_in_every_version() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (node, peer) = (lab.node(3), lab.pod("web-0")?);
        let mut used: Vec<IpAddr> = Vec::new();
        for version in ["0.4.0", "1.0.0", "1.1.0"] {
            let sandbox = Sandbox::new(&node, "versions")?;
            let mut config = config(version);
            let supported = sandbox.call("VERSION", &config)?["supportedVersions"].take();
            assert!(items(&supported).contains(&json!(version)));

            let result = sandbox.call("ADD", &config)?;
            assert_eq!(result["cniVersion"], version);
            let addresses = addresses(&result)?;
            assert_eq!(allocated_ips(&node)?, addresses.iter().copied().collect());
            assert!(addresses.iter().all(|address| !used.contains(address)), "{addresses:?} were just freed");
            used.extend(addresses);
            node.sh(&format!("ip netns exec versions busybox ping -c 1 -W 3 {}", peer.ip()))?;

            config["prevResult"] = result;
            sandbox.call("CHECK", &config)?;
            node.sh("ip -n versions link delete eth0")?;
            sandbox.refusal("CHECK", &config)?;
            sandbox.call("DEL", &config)?;
            sandbox.remove()?;
            sandbox.call("DEL", &config)?;
            ensure_holds_only(&node, &[])?;
        }
        Ok(())
    })
}

#[test]
fn a_failed_add_leaves_nothing() -> Result<()> {
    TUNNEL.alone(|lab| {
        let node = lab.node(3);
        let sandbox = Sandbox::new(&node, "occupied")?;
        node.sh("ip -n occupied link add eth0 type bridge")?;
        sandbox.refusal("ADD", &config("1.1.0"))?;
        ensure_holds_only(&node, &[])?;
        sandbox.remove()
    })
}

#[test]
fn gc_and_a_lost_namespace_both_free_addresses() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (node, mut config) = (lab.node(3), config("1.1.0"));
        let (kept, forgotten) = (Sandbox::new(&node, "kept")?, Sandbox::new(&node, "forgotten")?);
        kept.call("STATUS", &config)?;
        let addresses = addresses(&kept.call("ADD", &config)?)?;
        forgotten.call("ADD", &config)?;

        config["cni.dev/valid-attachments"] = json!([{"containerID": "kept", "ifname": "eth0"}]);
        kept.call("GC", &config)?;
        assert_eq!(allocated_ips(&node)?, addresses.into_iter().collect());

        forgotten.remove()?;
        kept.remove()?;
        wait_for("the agent to miss the veth", || ensure_holds_only(&node, &[]))
    })
}

#[test]
fn without_the_agent_add_says_try_later_and_del_succeeds() -> Result<()> {
    TUNNEL.alone(|lab| {
        let node = lab.node(3);
        let [doomed, survivor] = lab.servers_on("agentless", [3, 3])?;
        lab.stop_agents()?;

        let sandbox = Sandbox::new(&node, "agentless")?;
        assert_eq!(sandbox.refusal("ADD", &config("1.1.0"))?, TRY_AGAIN_LATER);
        assert_eq!(sandbox.refusal("STATUS", &config("1.1.0"))?, NOT_AVAILABLE);
        sandbox.remove()?;
        doomed.delete()?;
        assert!(allocated_ips(&node)?.contains(&doomed.ip()));
        ensure_mesh(&[survivor.clone(), lab.pod("web-0")?])?;

        lab.start_agents()?;
        wait_for("the deleted pod's address to be freed", || ensure_holds_only(&node, &[&survivor]))?;
        lab.await_healthy()?;
        survivor.delete()
    })
}

#[test]
fn many_pods_at_once_get_distinct_addresses_and_give_them_back() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (node, pods) = (lab.node(3), lab.servers_on("crowd", [3; 8])?);
        ensure_holds_only(&node, &pods.each_ref())?;
        assert_eq!(allocated_ips(&node)?.len(), 2 * pods.len());
        ensure_mesh(&pods)?;

        lab.api()?.delete("/api/v1/namespaces/default/pods?labelSelector=app=crowd")?;
        wait_for("every address to be freed", || ensure_holds_only(&node, &[]))
    })
}

#[test]
fn add_waits_for_the_labels_of_a_pod_that_a_policy_may_select() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (api, node, config) = (lab.api()?, lab.node(3), config("1.1.0"));
        lab.namespace("guarded")?;
        let mut manifest = Pod::manifest("twin", "twin", 2);
        manifest["metadata"]["namespace"] = "guarded".into();
        let uid = api.apply(&manifest)?["metadata"]["uid"].as_str().map(String::from).context("no UID")?;
        let metadata = json!({"name": "any", "namespace": "guarded"});
        let spec = json!({"podSelector": {"matchLabels": {"app": "other"}}});
        api.apply(&json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}))?;

        let mut sandbox = Sandbox::new(&node, "guarded")?;
        sandbox.arguments = "K8S_POD_NAMESPACE=guarded;K8S_POD_NAME=twin;K8S_POD_UID=its-successor".into();
        let refusal = wait_for("the policy to arrive", || {
            sandbox.call("DEL", &config)?;
            sandbox.refusal("ADD", &config)
        })?;
        assert_eq!(refusal, TRY_AGAIN_LATER);
        sandbox.arguments = sandbox.arguments.replace("its-successor", &uid);
        sandbox.call("ADD", &config)?;
        sandbox.call("DEL", &config)?;
        sandbox.remove()?;
        api.delete("/api/v1/namespaces/guarded")
    })
}

fn config(version: &str) -> Value {
    json!({"cniVersion": version, "name": "bootlace", "type": "bootlace"})
}

fn addresses(result: &Value) -> Result<Vec<IpAddr>> {
    let nets = items(&result["ips"]).iter().map(|ip| serde_json::from_value::<IpNet>(ip["address"].clone()));
    let addresses = nets.map(|net| Ok(net?.addr())).collect::<Result<Vec<_>>>()?;
    ensure!(addresses.len() == 2, "a dual-stack pod got {addresses:?}");
    Ok(addresses)
}

/// A network namespace on a node, for which the test plays the runtime. Its name is also the container's ID.
struct Sandbox<'a> {
    node: &'a Node<'a>,
    name: &'a str,
    arguments: String,
}

impl<'a> Sandbox<'a> {
    fn new(node: &'a Node<'a>, name: &'a str) -> Result<Self> {
        node.sh(&format!("ip netns add {name}"))?;
        Ok(Self { node, name, arguments: String::new() })
    }

    fn remove(&self) -> Result<()> {
        self.node.sh(&format!("ip netns delete {}", self.name)).map(drop)
    }

    /// Expects success, and returns the result.
    fn call(&self, command: &str, config: &Value) -> Result<Value> {
        let (succeeded, output) = self.run(command, config)?;
        ensure!(succeeded, "{command} failed: {output}");
        Ok(output)
    }

    /// Expects failure, and returns the error's code.
    fn refusal(&self, command: &str, config: &Value) -> Result<u64> {
        let (succeeded, output) = self.run(command, config)?;
        ensure!(!succeeded, "{command} succeeded: {output}");
        output["code"].as_u64().with_context(|| format!("{command} failed without a code: {output}"))
    }

    fn run(&self, command: &str, config: &Value) -> Result<(bool, Value)> {
        self.node.write("/run/lab/cni-input", config.to_string())?;
        let mut plugin = self.node.bootlace()?;
        plugin.stdin(std::fs::File::open(self.node.path("/run/lab/cni-input")?)?).envs([
            ("CNI_COMMAND", command),
            ("CNI_CONTAINERID", self.name),
            ("CNI_NETNS", &format!("/run/netns/{}", self.name)),
            ("CNI_ARGS", &self.arguments),
            ("CNI_IFNAME", "eth0"),
            ("CNI_PATH", "/opt/cni/bin"),
        ]);
        let outcome = plugin.outcome()?;
        let output = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| json!(outcome.text()));
        Ok((outcome.code == Some(0), output))
    }
}
