//! What the chart renders, with no cluster.

use bootlace_model::settings::{CONFIG_MAP, LIVE_KEYS, Live, LogLevel, Settings, resolve};
use serde_json::{Value, json};

use crate::control_plane::{CHART, run, tool};

pub fn render(arguments: &str) -> Result<String, String> {
    run(tool("helm").args(["template", CHART]).args(arguments.split_whitespace()))
}

pub fn objects(arguments: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&render(arguments).unwrap()).unwrap()
}

pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name).expect(name)
}

fn pod_template(arguments: &str) -> Value {
    find(&objects(arguments), "DaemonSet", "bootlace")["spec"]["template"].clone()
}

/// What an agent makes of the manifests.
pub fn settings(arguments: &str) -> Settings {
    let objects = objects(arguments);
    let agent = &find(&objects, "DaemonSet", "bootlace")["spec"]["template"]["spec"]["containers"][0];
    let variable = agent["env"].as_array().unwrap().iter().find(|it| it["name"] == "BOOTLACE_SETTINGS");
    let data = serde_json::from_value(find(&objects, "ConfigMap", CONFIG_MAP)["data"].clone()).unwrap();
    let (current, _) = resolve(variable.unwrap()["value"].as_str().unwrap(), Live::Listed(&data), None);
    assert_eq!(current.problems, []);
    current.settings
}

pub fn defaults() -> Settings {
    Settings { settings_config_map: CONFIG_MAP.into(), ..Settings::default() }
}

#[test]
fn the_charts_defaults_are_the_agents() {
    assert_eq!(settings(""), defaults());
    // `helm upgrade --reuse-values` gives no default to a value that the installed release lacks.
    assert_eq!(settings("--set logLevel=null"), defaults());
    assert!(render("").unwrap().contains(concat!("localhost/bootlace:", env!("CARGO_PKG_VERSION"))));
}

#[test]
fn values_reach_the_agent() {
    let settings = settings("--set k8sServicePort=443,ipam.pool={fd00::/48} --set-json bpf.flows=4000000");
    assert_eq!((settings.k8s_service_port, settings.bpf.flows), (Some(443), 4_000_000));
    assert_eq!(settings.ipam.pool, ["fd00::/48".parse().unwrap()]);
}

#[test]
fn the_usual_values_of_a_chart_reach_the_pods_and_not_the_settings() {
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = format!(
        "--set vip.address=10.0.0.9,image.digest={digest},commonLabels.team=net,podLabels.tier=base,logFormat=json \
         --set priorityClassName=high,minReadySeconds=7,vip.nodeSelector.role=lb,vip.resources.limits.memory=1Gi \
         --set tolerations[0].key=a,extraEnv[0].name=TZ,extraEnv[0].value=UTC,affinity.nodeAffinity.x=y \
         --set podLabels.app\\.kubernetes\\.io/name=mine"
    );
    let objects = objects(&values);
    assert!(objects.iter().all(|object| object["metadata"]["labels"]["team"] == "net"));
    let [agent, vip] = ["bootlace", "bootlace-vip"].map(|name| {
        let set = &find(&objects, "DaemonSet", name)["spec"];
        let (labels, pod) = (&set["template"]["metadata"]["labels"], &set["template"]["spec"]);
        assert_eq!(["team", "tier", "app.kubernetes.io/name"].map(|key| &labels[key]), ["net", "base", name]);
        assert_eq!(
            (&pod["priorityClassName"], &pod["tolerations"]),
            (&json!("high"), &json!([{"key": "a"}]))
        );
        assert!(pod["containers"][0]["image"].as_str().unwrap().ends_with(&format!("@{digest}")));
        assert!(pod["containers"][0]["env"].to_string().contains("BOOTLACE_LOG_FORMAT"));
        (set, pod)
    });
    assert!(agent.0["minReadySeconds"] == 7 && agent.1["affinity"]["nodeAffinity"]["x"] == "y");
    assert_eq!(
        agent.1["containers"][0]["env"].as_array().unwrap().last(),
        Some(&json!({"name": "TZ", "value": "UTC"}))
    );
    assert!(vip.1["nodeSelector"] == json!({"role": "lb"}) && vip.1["affinity"].is_null());
    assert_eq!(vip.1["containers"][0]["resources"]["limits"]["memory"], "1Gi");
    assert_eq!(settings(&values), settings("--set vip.address=10.0.0.9"));

    // `helm upgrade --reuse-values` from a release that lacks them.
    let lacking = "tolerations priorityClassName crds logFormat extraEnv podLabels commonLabels minReadySeconds affinity";
    let lacking: String = lacking.split(' ').map(|value| format!("--set {value}=null ")).collect();
    assert_eq!(pod_template(&lacking), pod_template(""));
}

#[test]
fn a_live_value_restarts_no_agent_and_any_other_does() {
    let objects = objects("");
    assert!(find(&objects, "ConfigMap", CONFIG_MAP)["data"].as_object().unwrap().keys().eq(LIVE_KEYS));
    let live = "--set routingMode=native,autoDirectNodeRoutes=true,MTU=1400,policyAuditMode=true,logLevel=debug \
        --set enableIPv4Masquerade=false,enableIPv6Masquerade=false,socketLB.hostNamespaceOnly=false \
        --set ipv4NativeRoutingCIDR=10.0.0.0/8,ipv6NativeRoutingCIDR=fd00::/8,serviceCIDR={10.43.0.0/16} \
        --set externalIPs.allowedCIDRs={192.0.2.0/24},ipam.pool={10.42.0.0/16},vip.address=192.0.2.1,vip.routerId=7 \
        --set loadBalancer.pools={192.0.2.9-192.0.2.10,fd00::f-fd00::10,fd00::ffff-FD00::1:0,172.127.0.0/24}";
    assert_eq!(pod_template(live), pod_template("--set routingMode=native"));
    assert_ne!(pod_template(live), pod_template(""));
    let settings = settings(live);
    assert_eq!(
        (settings.mtu, settings.log_level, settings.load_balancer.pools.len()),
        (1400, LogLevel::Debug, 4)
    );
}

#[test]
fn the_notes_name_the_port_that_the_values_need() {
    for (values, port) in [
        ("routingMode=tunnel", Some("8472.")),
        ("routingMode=native", None),
        ("routingMode=native,encryption.enabled=true", Some("51871.")),
    ] {
        let install = ["install", "bootlace", CHART, "--dry-run=client", "--set", values];
        let notes = run(tool("helm").args(install)).unwrap();
        assert_eq!(notes.split_once("each other on UDP port ").map(|(_, rest)| rest.trim()), port);
    }
}

#[test]
fn mistakes_are_refused_before_the_rollout() {
    for (value, named) in [
        ("routingmode=native", "routingmode"),
        ("routingMode=vxlan", "routingMode"),
        ("serviceCIDR={10.43.0.1}", "serviceCIDR"),
        ("autoDirectNodeRoutes=true", "needs routingMode: native"),
        ("MTU=100", "576"),
        ("loadBalancer.pools={10.0.0.1-9}", "pools"),
        ("loadBalancer.pools={10.0.0.256}", "pools"),
        ("loadBalancer.pools={10.0.0.10-10.0.0.9}", "runs backwards"),
        ("loadBalancer.pools={fd00::1:0-fd00::ffff}", "runs backwards"),
        ("loadBalancer.pools={0.0.0.0/0}", "unicast"),
        ("loadBalancer.pools={fe80::1}", "unicast"),
        ("encryption.podCIDRs={0.0.0.0/0}", "cut the nodes off"),
        ("logLevel=loud", "logLevel"),
        ("vip.address=10.0.0.9/24", "address"),
        ("vip.address=10.0.0.9,vip.peers={fd00::1}", "addresses of its family"),
        ("ipam.pool={10.0.0.0/25}", "raise ipam.ipv4MaskSize"),
        ("ipam.pool={10.0.0.0/16,10.1.0.0/16}", "two IPv4 ranges"),
    ] {
        let message = render(&format!("--set {value}")).unwrap_err();
        assert!(message.contains(named), "{value}: {message}");
    }
}

#[test]
fn the_policy_and_the_pools_rights_come_only_where_they_apply() {
    let has = |arguments, text| render(arguments).unwrap().contains(text);
    assert!(has("--kube-version 1.30.0", "ValidatingAdmissionPolicy"));
    assert!(!has("--kube-version 1.29.9", "ValidatingAdmissionPolicy"));
    assert!(has("--set ipam.pool={10.0.0.0/16}", "leases"));
    assert!(!has("", "leases"));
    assert!(has("--set loadBalancer.pools={10.0.0.1-10.0.0.9,fd00::/120}", "resources: [services/status]"));
    assert!(!has("--set ipam.pool={10.0.0.0/16}", "resources: [services/status]"));
}

#[test]
fn the_vip_comes_only_with_an_address() {
    assert!(!render("").unwrap().contains("bootlace-vip"));
    let values = "--set vip.address=10.0.0.9,vip.interface=eth1,vip.routerId=7,vip.peers={10.0.0.1,10.0.0.2}";
    let manifests = render(values).unwrap();
    let flags: Vec<_> =
        manifests.lines().filter_map(|line| line.trim().strip_prefix("- \"--")?.strip_suffix('"')).collect();
    let health = "health=https://127.0.0.1:6443/readyz?exclude=etcd&exclude=etcd-readiness";
    assert_eq!(
        flags,
        ["address=10.0.0.9", "interface=eth1", "router-id=7", "peer=10.0.0.1", "peer=10.0.0.2", health]
    );
    assert_eq!(settings(values).vip.address, Some([10, 0, 0, 9].into()));
}
