//! What a node puts into a bundle. Nothing here reads a key, a token, or another CNI's config.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use bootlace_cni::protocol::Request;
use bootlace_datapath::bpf::{PIN_ROOT, readings};
use bootlace_datapath::net::Network;
use bootlace_inspect::bundle::NodeFiles;
use bootlace_model::report::Report;

const POD_LOGS: &str = "/var/log/pods";
const FILES: [(&str, &str); 3] =
    [("kernel.txt", "/proc/version"), ("os-release.txt", "/etc/os-release"), ("snmp.txt", "/proc/net/snmp")];

/// Under `kubectl exec` the host's files are behind its first process.
pub fn enter_host() -> anyhow::Result<()> {
    std::os::unix::fs::chroot("/proc/1/root").context("this needs root on a node, or an agent's pod")?;
    Ok(std::env::set_current_dir("/")?)
}

pub fn gather() -> NodeFiles {
    let mut files =
        Vec::from(FILES.map(|(name, path)| (name.to_owned(), fs::read_to_string(path).map_err(Into::into))));
    let report = bootlace_cni::client::ask::<Report>(&Request::Status).map_err(anyhow::Error::from);
    files.push(("report.json".into(), report.and_then(|it| Ok(serde_json::to_string_pretty(&it)?))));
    files.push(("nftables.txt".into(), output_of("nft", &["list", "ruleset"])));
    match Network::open().map_err(anyhow::Error::from).and_then(|mut network| Ok(network.read_host()?)) {
        Ok(host) => {
            let lists = [
                ("links", lines(&host.devices)),
                ("routes", lines(&host.routes)),
                ("rules", lines(&host.rules)),
            ];
            files.extend(lists.map(|(name, text)| (format!("{name}.txt"), Ok(text))));
        }
        Err(error) => files.push(("links".into(), Err(error))),
    }
    match readings::dump(Path::new(PIN_ROOT)) {
        Ok(maps) => files.extend(maps.into_iter().map(|(name, text)| (format!("map-{name}.txt"), Ok(text)))),
        Err(error) => files.push(("maps".into(), Err(error))),
    }
    files.into_iter().map(|(name, text)| (name, text.map_err(|error| format!("{error:#}")))).collect()
}

/// With the logs that the kubelet keeps of Bootlace's pods. `None` where those cannot be read.
pub fn with_logs() -> Option<NodeFiles> {
    let children =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files = fs::read_dir("/run/bootlace").ok().map(|_| gather())?;
    for pod in children(POD_LOGS.into()) {
        let folder = pod.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let Some(name) = folder.split('_').nth(1).filter(|name| name.starts_with("bootlace-")) else {
            continue;
        };
        let runs = ["agent", "vip"].into_iter().flat_map(|container| children(pod.join(container)));
        for log in runs.filter(|path| path.extension().is_some_and(|ending| ending == "log")) {
            let text = fs::read_to_string(&log).map_err(|error| error.to_string());
            files.insert(format!("{name}.{}", log.file_name().unwrap_or_default().display()), text);
        }
    }
    Some(files)
}

fn lines(items: &[impl Debug]) -> String {
    items.iter().map(|item| format!("{item:?}\n")).collect()
}

fn output_of(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(program).args(arguments).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").output();
    let output = output.with_context(|| format!("the node has no `{program}`"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
