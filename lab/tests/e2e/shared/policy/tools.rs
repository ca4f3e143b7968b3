//! `policy suggest` and `policy preview` on real traffic, and the rules that flows name.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bootlace_lab::resolver::{Resolver, look_up};
use bootlace_lab::{Family, PORT, Run, Transport, wait_for};
use serde_json::json;

use super::{app_is, await_silence, ensure_silent, pod_in};
use crate::shared::clusters::TUNNEL;
use crate::shared::flows::tools::{observe, resembles};

#[test]
fn the_suggested_policies_allow_what_was_seen_and_a_preview_names_what_a_denial_breaks() -> Result<()> {
    const NAMESPACE: &str = "policy-suggest";
    // Other tests' traffic could push these flows out of the nodes' history.
    TUNNEL.alone(|lab| {
        lab.namespace(NAMESPACE)?;
        let pods = lab.start_pods(&[("cart", 1), ("db", 2), ("dns", 2)].map(|(name, node)| pod_in(NAMESPACE, name, node)))?;
        let (cart, db, dns) = (pods[0].net()?, pods[1].address(), SocketAddr::new(pods[2].ip(), 53));
        let _resolver = Resolver::start(&pods[2].net()?, 53, vec![("pay.example.com", lab.internet().ip())])?;
        let traffic = || {
            let address = look_up(&cart, (Transport::Udp, dns), "pay.example.com", Family::V4)?.context("refused")?;
            cart.ask(Transport::Tcp, (address, PORT))?;
            anyhow::Ok(cart.ask(Transport::Tcp, db).map(drop)?)
        };
        let directory = tempfile::tempdir()?;
        let (suggested, denial) = (directory.path().join("suggested.yaml"), directory.path().join("denial.json"));
        let text = wait_for("all of the traffic to be observed", || {
            traffic()?;
            let text = lab.bootlace()?.args(["policy", "suggest", "-n", NAMESPACE]).read()?;
            ensure!(text.contains("matchName: pay.example.com") && text.matches("from:").count() == 2, "{text}");
            Ok(text)
        })?;
        fs::write(&suggested, &text)?;
        let preview = |file| lab.bootlace()?.args(["policy", "preview", "-f"]).arg(file).outcome();
        let harmless = preview(&suggested)?;
        ensure!(harmless.code == Some(0), "{}\n{text}", harmless.text());

        lab.kubectl()?.args(["apply", "-f"]).arg(&suggested).read()?;
        await_silence(&pods[1].net()?, pods[0].address())?;
        await_silence(&lab.pod("web-2")?.net()?, db)?;
        wait_for("the same traffic to pass", traffic)?;
        ensure_silent(&cart, (lab.outside().ip(), PORT).into())?;
        let question = ["policy", "verdict", "--from", "policy-suggest/cart", "--to", "pay.example.com", "--port", "8080"];
        let verdict = lab.bootlace()?.args(question).read()?;
        ensure!(verdict.contains("by CiliumNetworkPolicy policy-suggest/cart egress[0]"), "{verdict}");

        let own = |app| json!({"pods": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}}, "podSelector": app_is(app)}});
        let rule = json!({"name": "no-cart", "action": "Deny", "from": [own("cart")]});
        let policy = json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2",
            "kind": "ClusterNetworkPolicy",
            "metadata": {"name": "guard"},
            "spec": {"tier": "Admin", "priority": 7, "subject": own("db"), "ingress": [rule]},
        });
        fs::write(&denial, policy.to_string())?;
        let harmful = preview(&denial)?;
        let broken: Vec<_> = harmful.stdout.lines().filter(|line| line.starts_with("would break")).collect();
        let is_named = matches!(broken[..], [only] if only.contains("policy-suggest/cart to policy-suggest/db on 8080/TCP"));
        ensure!(harmful.code == Some(1) && is_named && harmful.stdout.contains("Admin tier, priority 7"), "{}", harmful.text());

        lab.api()?.apply(&policy)?;
        await_silence(&cart, db)?;
        let denied = json!({"drop_reason": 181, "ingress_denied_by": [{"kind": "ClusterNetworkPolicy", "name": "guard", "rule": "ingress[0]"}]});
        let by_name = json!({"egress_allowed_by": [{"kind": "CiliumNetworkPolicy", "name": "cart", "namespace": NAMESPACE, "rule": "egress[0]"}]});
        wait_for("flows to name the deciding rules", || {
            let flows = observe(lab, &format!("-n {NAMESPACE} --last 500"))?;
            let missing = [&denied, &by_name].into_iter().find(|pattern| !flows.iter().any(|flow| resembles(flow, pattern)));
            ensure!(missing.is_none(), "none is like {missing:?}");
            Ok(())
        })?;
        lab.api()?.delete(&bootlace_lab::Api::path_of(&policy)?)?;
        lab.api()?.delete(&format!("/api/v1/namespaces/{NAMESPACE}"))
    })
}
