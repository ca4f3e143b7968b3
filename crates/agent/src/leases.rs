//! Which pod has which address: a file for each veth, so that a restarted agent knows its pods.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use bootlace_cni::protocol::Attachment;
use bootlace_datapath::net::PodLink;
use bootlace_datapath::uptime;
use bootlace_model::objects::Name;
use bootlace_model::pod_ipam::{Freed, Shortage};
use bootlace_model::policy::LocalEndpoint;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::services::HostPort;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::files;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub attachment: Attachment,
    pub pod: Name,
    #[serde(default)]
    pub pod_uid: Option<String>,
    pub link: PodLink,
    pub host_ports: Vec<HostPort>,
}

impl Lease {
    pub fn as_local(&self) -> LocalEndpoint<'_> {
        LocalEndpoint { name: &self.pod, uid: self.pod_uid.as_deref(), addresses: &self.link.addresses }
    }
}

/// Names the veth and its MAC address. Every release must derive the same.
pub fn digest(attachment: &Attachment) -> u64 {
    fingerprint(&format!("{}/{}", attachment.container_id, attachment.ifname))
}

/// The same in every release.
pub fn fingerprint(text: &str) -> u64 {
    Sha256::digest(text).iter().take(8).fold(0, |digest, byte| digest << 8 | u64::from(*byte))
}

pub fn device_of(attachment: &Attachment) -> String {
    PodLink::device_name(digest(attachment))
}

pub struct Leases {
    directory: PathBuf,
    by_device: BTreeMap<String, Lease>,
    freed: Freed,
    /// Files that are left as they are, for an administrator to look at.
    unreadable: BTreeMap<PathBuf, Problem>,
}

impl Leases {
    pub fn load(run_dir: &Path) -> Self {
        let mut leases = Self {
            directory: run_dir.into(),
            by_device: BTreeMap::new(),
            freed: Freed::default(),
            unreadable: BTreeMap::new(),
        };
        // Losing this list costs only the pause before an address is used again.
        leases.freed = files::load(&leases.freed_path()).ok().flatten().unwrap_or_default();
        let paths =
            fs::read_dir(run_dir.join("leases")).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
            match files::load::<Lease>(&path) {
                Ok(lease) => leases.by_device.extend(lease.map(|lease| (lease.link.device.clone(), lease))),
                Err(error) => {
                    let fix = "delete that file, and recreate the pod whose veth has its name";
                    leases
                        .unreadable
                        .insert(path, Problem::new(Reason::UnreadableLease, format!("{error:#}"), fix));
                }
            }
        }
        leases
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Lease> {
        self.by_device.values()
    }

    pub fn get(&self, device: &str) -> Option<&Lease> {
        self.by_device.get(device)
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.unreadable.iter().filter(|(path, _)| path.exists()).map(|(_, problem)| problem)
    }

    /// A free address of `block` that is not `reserved` either.
    pub fn pick(&self, block: &IpNet, reserved: impl Fn(IpAddr) -> bool) -> Result<IpAddr, Shortage> {
        let leased: std::collections::HashSet<_> =
            self.all().flat_map(|lease| &lease.link.addresses).collect();
        self.freed.pick(block, uptime().as_secs(), |address| leased.contains(&address) || reserved(address))
    }

    pub fn insert(&mut self, lease: Lease) -> anyhow::Result<()> {
        files::store(&self.path(&lease.link.device), &lease)?;
        self.by_device.insert(lease.link.device.clone(), lease);
        Ok(())
    }

    pub fn remove(&mut self, device: &str) -> Option<Lease> {
        let lease = self.by_device.remove(device)?;
        lease.link.addresses.iter().for_each(|address| self.freed.note(*address, uptime().as_secs()));
        // A file that stays behind has lost its veth, so the next run frees it again.
        if let Err(error) =
            files::remove(&self.path(device)).and(files::store(&self.freed_path(), &self.freed))
        {
            tracing::warn!("{error:#}");
        }
        Some(lease)
    }

    fn path(&self, device: &str) -> PathBuf {
        self.directory.join("leases").join(device).with_extension("json")
    }

    fn freed_path(&self) -> PathBuf {
        self.directory.join("freed.json")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A lease of format 1, as the first release writes it. Every later release must read it.
    const FORMAT_1: &str = r#"{"format": 1, "content": {
        "attachment": {"containerID": "c0ffee", "ifname": "eth0"},
        "pod": {"namespace": "shop", "name": "cart"},
        "link": {"device": "lace6ad2516ced2", "index": 7, "mac": [10, 1, 2, 3, 4, 5], "addresses": ["10.42.0.2"], "netnsCookie": 9},
        "hostPorts": [{"hostIp": null, "hostPort": 80, "containerPort": 8080, "protocol": "TCP"}]}}"#;

    #[test]
    fn leases_and_freed_addresses_survive_a_restart_beside_a_broken_file() {
        let run = tempfile::tempdir().unwrap();
        fs::create_dir(run.path().join("leases")).unwrap();
        fs::write(run.path().join("leases/lace6ad2516ced2.json"), FORMAT_1).unwrap();
        fs::write(run.path().join("leases/broken.json"), "{").unwrap();
        let next =
            |leases: &Leases| leases.pick(&"10.42.0.0/24".parse().unwrap(), |_| false).unwrap().to_string();

        let mut leases = Leases::load(run.path());
        assert_eq!((next(&leases).as_str(), leases.problems().count()), ("10.42.0.3", 1));
        assert_eq!(device_of(&leases.remove("lace6ad2516ced2").unwrap().attachment), "lace6ad2516ced2");

        let leases = Leases::load(run.path());
        assert_eq!((next(&leases).as_str(), leases.all().len()), ("10.42.0.3", 0));
    }
}
