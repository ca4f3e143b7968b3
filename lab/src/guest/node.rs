//! A guest on the lab's network, with a real agent. It has no kubelet, which would crawl under emulation: the lab
//! registers its Node, starts its agent and calls its CNI plugin.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::initramfs::Initramfs;
use super::kernel::Kernel;
use crate::artifacts::Product;
use crate::product::AGENTS;
use crate::{Family, Lab, PORT, items, wait_for};

const HOST: u8 = 50;
const SHELL_PORT: u16 = 23;
const SECRETS: &str = "var/run/secrets/kubernetes.io/serviceaccount";

pub struct GuestNode<'a>(&'a Lab);

impl<'a> GuestNode<'a> {
    pub const NAME: &'static str = "guest";

    /// The lab must have IPv4 first, and Bootlace installed. The guest's card gets no IPv6 address.
    pub fn join(lab: &'a Lab, kernel: &Kernel) -> Result<Self> {
        let (guest, switch) = (Self(lab), lab.switch());
        let pod = guest.register()?;
        let files = Initramfs::new(kernel, lab.dir.join("guest"))?;
        files.add_program("bootlace", &Product::current()?.binary)?;
        files.add_program("lab-helper", &lab.helper())?;
        files.write(&format!("{SECRETS}/ca.crt"), &lab.authority.certificate)?;
        files.write(&format!("{SECRETS}/token"), &guest.token_of(&pod)?)?;
        let kubeconfig = crate::pki::kubeconfig(&lab.node(1).api_url(), "", "");
        files.write("etc/kubernetes/kubelet.conf", &kubeconfig)?;
        files.write("agent", &agent_script(&pod)?)?;

        let (address, gateway) = (guest.ip(), switch.ip());
        let script = format!(
            "ip link set lo up; ip link set eth0 up; ip address add {address}/24 dev eth0; ip route add default via {gateway}
             busybox nc -ll -p {SHELL_PORT} -e /bin/busybox sh"
        );
        switch.sh("ip tuntap add guest mode tap; ip link set guest master br0 up")?;
        let card = "tap,ifname=guest,script=no,downscript=no,model=virtio-net-pci";
        switch.add_service("guest", files.into_command(&script, card)?)?;
        wait_for("the guest to boot", || guest.sh("true"))?;
        Ok(guest)
    }

    pub fn ip(&self) -> IpAddr {
        Family::V4.lan(HOST)
    }

    /// Runs a script in busybox's shell, and returns what it printed.
    pub fn sh(&self, script: &str) -> Result<String> {
        let mut shell = self.0.switch().net()?.run(|| Ok(TcpStream::connect((self.ip(), SHELL_PORT))?))?;
        writeln!(shell, "(set -e; {script}\n) 2>&1 < /dev/null; echo \" $?\"; exit")?;
        let mut output = String::new();
        shell.read_to_string(&mut output)?;
        let (output, code) = output.rsplit_once(' ').unwrap_or_default();
        ensure!(code.trim() == "0", "`{script}` failed in the guest:\n{output}");
        Ok(output.into())
    }

    /// Waits until it reaches a peer, with a report that is `wanted`. `/tmp/agent.pid` has its number.
    pub fn start_agent_and_await(&self, wanted: impl Fn(&Value) -> bool) -> Result<()> {
        self.sh("busybox sh /agent >> /tmp/agent.log 2>&1 & echo $! > /tmp/agent.pid")?;
        let healthy = wait_for("the guest's agent", || {
            let status: Value =
                serde_json::from_str(&self.sh("bootlace status --local --format=json || true")?)?;
            let report = &status["nodes"][0]["report"];
            ensure!(wanted(report) && report["peers"][0]["reach"] == "reached", "{status}");
            Ok(())
        });
        healthy.map_err(|error| error.context(self.sh("tail -20 /tmp/agent.log").unwrap_or_default()))
    }

    /// Connects a namespace as a runtime would, and runs the test server in it.
    pub fn start_pod(&self, name: &str) -> Result<Vec<IpAddr>> {
        let result = self.sh(&format!(
            r#"busybox unshare -n lab-helper serve {name} {PORT} > /dev/null 2>&1 &
            while [ $(readlink /proc/$!/ns/net) = $(readlink /proc/1/ns/net) ]; do sleep 0.1; done
            echo $! > /tmp/{name}.pid
            echo '{{"cniVersion": "1.0.0", "type": "bootlace"}}' | CNI_COMMAND=ADD CNI_CONTAINERID={name} CNI_IFNAME=eth0 \
              CNI_NETNS=/proc/$!/ns/net CNI_ARGS='K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}' /opt/cni/bin/bootlace"#
        ))?;
        let address = |ip: &Value| Ok(serde_json::from_value::<ipnet::IpNet>(ip["address"].clone())?.addr());
        items(&serde_json::from_str::<Value>(&result)?["ips"]).iter().map(address).collect()
    }

    /// Returns the pod that the DaemonSet makes for it.
    fn register(&self) -> Result<Value> {
        let api = self.0.api()?;
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": self.ip()}],
            "conditions": [{"type": "Ready", "status": "True"}],
            "allocatable": {"pods": "10", "cpu": "2", "memory": "1Gi"},
        });
        let metadata = json!({"name": Self::NAME, "labels": {"kubernetes.io/os": "linux"}});
        api.post("/api/v1/nodes", &json!({"metadata": metadata, "status": status}))?;
        wait_for("the guest's agent to be scheduled", || {
            api.list(&format!("{AGENTS}&fieldSelector=spec.nodeName={}", Self::NAME))?
                .pop()
                .context("it is not")
        })
    }

    fn token_of(&self, pod: &Value) -> Result<String> {
        let bound = json!({"kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]});
        let path = "/api/v1/namespaces/kube-system/serviceaccounts/bootlace/token";
        let mut request = self.0.api()?.post(path, &json!({"spec": {"boundObjectRef": bound}}))?;
        Ok(serde_json::from_value(request["status"]["token"].take())?)
    }
}

fn agent_script(pod: &Value) -> Result<String> {
    let variables = items(&pod["spec"]["containers"][0]["env"]);
    let settings = variables.iter().find_map(|variable| variable["value"].as_str()).context("no settings")?;
    let (node, name) = (GuestNode::NAME, &pod["metadata"]["name"]);
    Ok(format!(
        "NODE_NAME={node} POD_NAME={name} POD_NAMESPACE=kube-system BOOTLACE_SETTINGS='{settings}' exec bootlace agent"
    ))
}
