//! firewalld and ufw, as they come. Whatever `status` tells the administrator to run is run.

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Families, Lab, Run, items, wait_for};
use serde_json::Value;

use crate::services::fixture::Cluster;
use crate::services::{every_path_works, pair, tunnel};
use crate::support::own_cluster;

/// Lets everyone do everything, on a socket in the machine's own `/run`.
const BUS: &str = r#"<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#;

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn firewalld() -> Result<()> {
    own_cluster(pair(Families::Dual), |lab| {
        for node in lab.nodes() {
            node.write("/run/dbus/bus.conf", BUS)?;
            node.add_service("dbus", ["dbus-daemon", "--nofork", "--config-file=/run/dbus/bus.conf"])?;
            node.sh("firewall-offline-cmd --add-port=6443/tcp --add-port=10250/tcp --add-port=8080/tcp --add-port=8080/udp")?;
            node.add_service("firewalld", ["firewalld", "--nofork", "--nopid"])?;
            wait_for("firewalld", || node.sh("firewall-cmd --state"))?;
        }
        let cluster = install_and_open_the_tunnel(lab, "firewall-cmd")?;
        lab.node(1).sh("firewall-cmd --reload")?;
        every_path_works(&cluster)?;

        // The administrator's own rules come before the agent's.
        lab.node(1).sh("p='firewall-cmd --permanent'; $p --new-policy=strict; $p --policy=strict --set-priority=100
            $p --policy=strict --add-ingress-zone=ANY; $p --policy=strict --add-egress-zone=ANY
            $p --policy=strict --add-rich-rule='rule family=ipv4 source address=10.42.0.0/16 reject'; firewall-cmd --reload")?;
        follow_advice(lab, 1, "FirewallBlocks", "--new-policy=bootlace")?;
        lab.await_healthy()?;
        every_path_works(&cluster)
    })
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn ufw() -> Result<()> {
    own_cluster(pair(Families::Dual), |lab| {
        for node in lab.nodes() {
            // The first line is what the package's own script does.
            node.sh("cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw
                     for port in 6443 10250 8080; do ufw allow $port; done; ufw logging off; ufw --force enable")?;
        }
        let cluster = install_and_open_the_tunnel(lab, "ufw")?;
        lab.node(1).sh("ufw default reject routed; ufw reload")?;
        every_path_works(&cluster)?;

        lab.node(1).sh("ufw route reject from 10.42.0.0/16")?;
        follow_advice(lab, 1, "FirewallBlocks", "ufw route")?;
        lab.await_healthy()?;
        every_path_works(&cluster)
    })
}

fn install_and_open_the_tunnel<'a>(lab: &'a Lab, program: &str) -> Result<Cluster<'a>> {
    lab.install(&tunnel())?;
    // One node's advice opens both, since either's would end the other's complaint.
    let command = follow_advice(lab, 1, "PodPathBlocked", program)?;
    lab.node(2).sh(&command)?;
    lab.await_healthy()?;
    let cluster = Cluster::new(lab)?;
    every_path_works(&cluster).map(|()| cluster)
}

/// Waits until `status` fails the node for this reason, and runs the command in its fix.
fn follow_advice(lab: &Lab, node: u8, reason: &str, words: &str) -> Result<String> {
    let command = wait_for(&format!("`status` to advise {words}"), || {
        let outcome = lab.bootlace()?.args(["status", "--format=json"]).outcome()?;
        let status: Value = serde_json::from_str(&outcome.stdout)?;
        let problems = &status["nodes"][usize::from(node) - 1]["problems"];
        let fix = items(problems).iter().find(|it| it["reason"] == reason).and_then(|it| it["fix"].as_str());
        let command = fix.and_then(|fix| fix.split('`').nth(1)).with_context(|| problems.to_string())?;
        ensure!(outcome.code == Some(1) && command.contains(words), "{problems}");
        Ok(command.to_owned())
    })?;
    lab.node(node).sh(&command).map(|_| command)
}
