//! The static pod that runs the VIP before there is a cluster.

use std::collections::BTreeSet;

use anyhow::ensure;

use crate::health::API_SERVER_URL;
use crate::report::DIRECTORY;
use crate::{Settings, router};

pub const DEFAULT_IMAGE: &str = concat!("localhost/bootlace:", env!("CARGO_PKG_VERSION"));

/// The pod as YAML. Without a health URL in `settings`, it follows the local API server.
pub fn static_pod(settings: &Settings, image: &str) -> anyhow::Result<String> {
    ensure!(
        !image.is_empty() && image.bytes().all(|c| c.is_ascii_alphanumeric() || b"./:@_-[]".contains(&c)),
        "--image {image:?} is not an image reference such as {DEFAULT_IMAGE}"
    );
    let mut flags = vec![format!("--address={}", settings.address)];
    flags.extend(settings.interface.iter().map(|name| format!("--interface={name}")));
    flags.push(format!("--priority={}", settings.priority));
    flags.push(format!("--router-id={}", settings.router_id));
    flags.extend(settings.peers.iter().map(|peer| format!("--peer={peer}")));
    let health = settings.health.as_ref().map_or(API_SERVER_URL.into(), ToString::to_string);
    flags.push(format!("--health={health}"));
    flags.extend(settings.balance.then(|| "--balance".into()));
    flags.extend(settings.routers.first().map(|router| format!("--bgp-asn={}", router.local_asn)));
    flags.extend(settings.routers.iter().map(|it| format!("--bgp-peer={}", router::format(it))));
    let (mut mounts, mut volumes) = (String::new(), String::new());
    for (number, file) in
        BTreeSet::from_iter(settings.routers.iter().flat_map(|it| &it.password_file)).iter().enumerate()
    {
        let (name, path) = (format!("- name: password-{number}"), quoted(&file.to_string_lossy()));
        mounts += &format!("\n        {name}\n          mountPath: {path}\n          readOnly: true");
        volumes += &format!("\n    {name}\n      hostPath:\n        path: {path}\n        type: File");
    }
    // The kubelet expands $(NAME) in arguments and turns $$ into $.
    let flags: String =
        flags.iter().map(|flag| format!("\n        - {}", quoted(&flag.replace('$', "$$")))).collect();
    // A dual-stack cluster runs one pod for each family.
    let name = if settings.address.is_ipv4() { "bootlace-vip" } else { "bootlace-vip6" };
    let image = quoted(image);
    Ok(format!(
        "\
apiVersion: v1
kind: Pod
metadata:
  name: {name}
  namespace: kube-system
  labels:
    app.kubernetes.io/name: bootlace-vip
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  priority: 2000001000
  containers:
    - name: vip
      image: {image}
      imagePullPolicy: IfNotPresent
      command: [/usr/bin/bootlace]
      args:
        - vip{flags}
      resources:
        requests:
          cpu: 100m
          memory: 32Mi
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seLinuxOptions:
          type: spc_t
        seccompProfile:
          type: RuntimeDefault
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, NET_RAW]
      volumeMounts:
        - name: reports
          mountPath: {DIRECTORY}{mounts}
  volumes:
    - name: reports
      hostPath:
        path: {DIRECTORY}
        type: DirectoryOrCreate{volumes}
"
    ))
}

/// A JSON string of ASCII is also a YAML string.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::parse;

    fn flags(line: &str) -> Vec<String> {
        let pod = static_pod(&parse(line).unwrap(), DEFAULT_IMAGE).unwrap();
        pod.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("        - ")?).ok()).collect()
    }

    #[test]
    fn the_pod_runs_with_the_settings_it_was_given() {
        let line = "--address fd00::9 --interface a\"#b --priority 7 --router-id 3 --peer fd00::1 \
                    --peer fd00::2 --health http://[::1]:80/ok --balance --bgp-asn 1 \
                    --bgp-peer fd00::3,asn=2,multihop=4,password-file=/etc/key";
        assert_eq!(
            format!("{:?}", parse(&flags(line).join(" "))),
            format!("{:?}", Ok::<_, ()>(parse(line).unwrap()))
        );
    }

    #[test]
    fn the_default_health_is_the_local_api_server_without_etcd() {
        let health = "--health=https://127.0.0.1:6443/readyz?exclude=etcd&exclude=etcd-readiness";
        assert_eq!(flags("--address 10.0.0.9").last().unwrap(), health);
    }

    #[test]
    fn text_stays_text() {
        assert!(flags("--address 10.0.0.9 --interface $(HOME)").contains(&"--interface=$$(HOME)".into()));
        assert!(static_pod(&parse("--address 10.0.0.9").unwrap(), "a\n  privileged: true").is_err());
    }
}
