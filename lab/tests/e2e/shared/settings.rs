//! Settings that change under running agents.

use anyhow::{Result, ensure};
use bootlace_lab::{Family, Lab, Service, Transport, wait_for};
use serde_json::{Value, json};

use super::clusters::TUNNEL;
use crate::support::*;

const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/bootlace-settings";

fn starts(lab: &Lab) -> Result<Vec<Value>> {
    lab.nodes().iter().map(|node| Ok(local_report(node)?["startedAt"].take())).collect()
}

#[test]
fn a_new_pool_restarts_no_agent_and_a_bad_one_leaves_the_last_good() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (api, before, [first, last]) =
            (lab.api()?, starts(lab)?, [150, 159].map(|it| Family::V4.lan(it)));
        let mut values = TUNNEL.values();
        values["loadBalancer"] = json!({"pools": [format!("{first}-{last}")]});
        lab.upgrade(&values)?;
        let mut service = Service::manifest("web");
        service["metadata"]["name"] = "pooled".into();
        (service["spec"]["type"], service["spec"]["ipFamilyPolicy"]) =
            ("LoadBalancer".into(), "SingleStack".into());
        let address = assigned_addresses(lab, &service)?[0];
        let outside = lab.outside().net()?;
        let answers =
            || wait_for("the address", || Ok(outside.ask(Transport::Tcp, (address, Service::PORT))?));
        answers()?;

        let backwards = format!("{last}-{first}");
        api.patch(CONFIG_MAP, &json!({"data": {"loadBalancer": json!({"pools": [backwards]}).to_string()}}))?;
        await_failing_status(|| lab.bootlace(), &[], &["loadBalancer.pools", &backwards])?;
        outside.ip("neighbour flush dev eth0")?;
        answers()?;
        ensure!(starts(lab)? == before, "an agent restarted");

        // Nor does the bad value stop an agent that starts with it.
        let node = lab.node(3);
        crash(&node.agent()?)?;
        wait_for("the agent to be ready", || node.agent_page("/readyz"))?;
        await_failing_status(|| node.bootlace(), &["--local"], &[&backwards])?;

        api.delete(CONFIG_MAP)?;
        await_failing_status(|| lab.bootlace(), &[], &["bootlace-settings", "helm upgrade"])?;
        outside.ip("neighbour flush dev eth0")?;
        answers()?;

        api.delete("/api/v1/namespaces/default/services/pooled")?;
        lab.upgrade(&TUNNEL.values())
    })
}
