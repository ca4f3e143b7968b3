//! A file for each endpoint, named after its veth, so that a restarted agent knows its pods.
//!
//! Each is kept under both `/run` and `/var/lib`, so that no pod is cut off when one of them is wiped or full.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bootlace_model::endpoints::{Attachment, Endpoint, Endpoints};
use bootlace_model::host::{Host, pod_device_name};
use bootlace_model::pod_ipam::Freed;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use sha2::{Digest, Sha256};

use super::files::{self, Record};

/// The folder's name in both places.
pub const FOLDER: &str = "leases";

/// Names the veth and its MAC address. Every release must derive the same.
pub fn digest(attachment: &Attachment) -> u64 {
    fingerprint(&format!("{}/{}", attachment.container_id, attachment.ifname))
}

/// The same in every release.
pub fn fingerprint(text: &str) -> u64 {
    Sha256::digest(text).iter().take(8).fold(0, |digest, byte| digest << 8 | u64::from(*byte))
}

pub fn device_of(attachment: &Attachment) -> String {
    pod_device_name(digest(attachment))
}

pub struct EndpointStore {
    folders: [PathBuf; 2],
    /// The veths that may have a file.
    devices: BTreeSet<String>,
    /// Losing it costs only the quarantine of the addresses.
    freed: Record<Freed>,
    /// Files that are left as they are, for an administrator to look at.
    unreadable: BTreeMap<PathBuf, Problem>,
}

#[derive(Debug)]
pub struct Unsaved {
    pub error: anyhow::Error,
    pub has_a_copy: bool,
}

impl EndpointStore {
    /// Also returns the stored endpoints. Some may have lost their veths.
    pub fn open(run_dir: &Path, state_dir: &Path, host: &Host) -> (Self, Vec<Endpoint>) {
        let folders = [run_dir, state_dir].map(|directory| directory.join(FOLDER));
        let (mut devices, mut unreadable, mut endpoints) =
            (BTreeSet::new(), BTreeMap::new(), BTreeMap::new());
        let [primary, copies] = folders.each_ref().map(|folder| {
            files::entries(folder)
                .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
        });
        // These outlast a reboot, perhaps cut short. Only one whose veth exists says anything.
        for path in copies {
            match files::load::<Endpoint>(&path).ok().flatten().filter(|it| it.link.device_on(host).is_some())
            {
                Some(endpoint) => _ = endpoints.insert(endpoint.link.device.clone(), endpoint),
                None => _ = files::remove(&path),
            }
        }
        for path in primary {
            match files::load::<Endpoint>(&path) {
                Ok(endpoint) => endpoints.extend(endpoint.map(|it| (it.link.device.clone(), it))),
                Err(error) => {
                    let fix = "delete that file, and recreate the pod whose veth has its name";
                    unreadable.insert(path, Problem::new(Reason::UnreadableLease, format!("{error:#}"), fix));
                }
            }
        }
        devices.extend(endpoints.keys().cloned());
        let freed = Record::open(run_dir.join("freed.json"));
        (Self { folders, devices, freed, unreadable }, endpoints.into_values().collect())
    }

    pub fn freed(&self) -> Freed {
        self.freed.get().cloned().unwrap_or_default()
    }

    pub fn problems(&mut self) -> impl Iterator<Item = &Problem> {
        self.unreadable.retain(|path, _| files::load::<Endpoint>(path).is_err());
        self.unreadable.values()
    }

    /// Writes the copies that are missing or wrong.
    pub fn save(&mut self, endpoint: &Endpoint) -> Result<(), Unsaved> {
        self.devices.insert(endpoint.link.device.clone());
        let [first, second] =
            self.paths(&endpoint.link.device).map(|path| match files::load::<Endpoint>(&path) {
                Ok(Some(held)) if held == *endpoint => Ok(()),
                _ => files::store_until_reboot(&path, endpoint),
            });
        let has_a_copy = first.is_ok() || second.is_ok();
        first.and(second).map_err(|error| Unsaved { error, has_a_copy })
    }

    /// Removes the files of the endpoints that have ended, and stores when their addresses were freed.
    pub fn forget_others(&mut self, endpoints: &Endpoints) -> anyhow::Result<()> {
        let current: BTreeSet<_> = endpoints.all.values().map(|endpoint| &endpoint.link.device).collect();
        // First, because the next run frees again whatever it still finds a file of.
        self.freed.set(endpoints.freed.clone());
        let saved = self.freed.save();
        for device in
            self.devices.iter().filter(|device| !current.contains(device)).cloned().collect::<Vec<_>>()
        {
            self.paths(&device).iter().try_for_each(|path| files::remove(path))?;
            self.devices.remove(&device);
        }
        saved
    }

    fn paths(&self, device: &str) -> [PathBuf; 2] {
        self.folders.each_ref().map(|folder| folder.join(device).with_extension("json"))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use bootlace_model::host::{Device, Snapshot};

    use super::*;

    /// A record of format 1, as the first release writes it. Every later release must read it.
    const FORMAT_1: &str = r#"{"format": 1, "content": {
        "attachment": {"containerID": "c0ffee", "ifname": "eth0"},
        "pod": {"namespace": "shop", "name": "cart"},
        "link": {"device": "lace6ad2516ced2", "index": 7, "mac": [10, 1, 2, 3, 4, 5], "addresses": ["10.42.0.2"], "netnsCookie": 9},
        "hostPorts": [{"hostIp": null, "hostPort": 80, "containerPort": 8080, "protocol": "TCP"}]}}"#;

    struct Disks {
        run: tempfile::TempDir,
        state: tempfile::TempDir,
    }

    impl Disks {
        fn of_the_first_release() -> Self {
            let disks = Self { run: tempfile::tempdir().unwrap(), state: tempfile::tempdir().unwrap() };
            fs::create_dir(disks.run.path().join(FOLDER)).unwrap();
            fs::write(disks.run.path().join("leases/lace6ad2516ced2.json"), FORMAT_1).unwrap();
            disks
        }

        fn open(&self, has_veth: bool) -> (EndpointStore, Vec<Endpoint>) {
            let veth =
                has_veth.then(|| Device { index: 7, name: "lace6ad2516ced2".into(), ..Device::default() });
            let host = Snapshot { devices: veth.into_iter().collect(), ..Snapshot::default() }.into();
            EndpointStore::open(self.run.path(), self.state.path(), &host)
        }
    }

    #[test]
    fn endpoints_and_freed_addresses_survive_a_restart_beside_a_broken_file() {
        let disks = Disks::of_the_first_release();
        fs::write(disks.run.path().join("leases/broken.json"), "{").unwrap();
        let (mut store, mut stored) = disks.open(true);
        assert_eq!((stored.len(), store.problems().count()), (1, 1));
        assert_eq!(device_of(&stored[0].attachment), "lace6ad2516ced2");

        let mut endpoints = Endpoints::default();
        endpoints.insert(stored.remove(0));
        endpoints.remove(7, 100);
        store.forget_others(&endpoints).unwrap();

        let (store, stored) = disks.open(false);
        let next = store.freed().pick(&"10.42.0.0/24".parse().unwrap(), 101, |_| false);
        assert_eq!((next.unwrap().to_string().as_str(), stored.len()), ("10.42.0.3", 0));
    }

    #[test]
    fn the_copy_stands_in_for_a_wiped_run_directory_but_not_after_a_reboot() {
        let disks = Disks::of_the_first_release();
        let (mut store, stored) = disks.open(true);
        store.save(&stored[0]).unwrap();
        fs::remove_dir_all(disks.run.path().join(FOLDER)).unwrap();

        assert_eq!(disks.open(true).1, stored);
        assert_eq!(disks.open(false).1, []);
        assert_eq!(files::entries(&disks.state.path().join(FOLDER)).count(), 0);
    }

    #[test]
    fn one_copy_that_cannot_be_written_is_told_from_two() {
        let disks = Disks::of_the_first_release();
        let (mut store, stored) = disks.open(true);
        for (disk, has_a_copy) in [(&disks.state, true), (&disks.run, false)] {
            files::remove(&disk.path().join(FOLDER)).unwrap();
            fs::write(disk.path().join(FOLDER), "not a folder").unwrap();
            assert_eq!(store.save(&stored[0]).unwrap_err().has_a_copy, has_a_copy);
        }
    }
}
