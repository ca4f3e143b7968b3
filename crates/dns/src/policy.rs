//! The policy that the agent has stored.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bootlace_model::dns_patterns::Patterns;
use bootlace_model::policy::names::DnsPolicy;

pub struct PolicyFile {
    path: PathBuf,
    /// Each version is a new file.
    stamp: Option<(u64, i64, i64)>,
    policy: Rc<DnsPolicy>,
    /// With those of the last version, which the programs use until the agent has written their maps too.
    filters: HashMap<u64, Patterns>,
}

impl PolicyFile {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), stamp: None, policy: Rc::default(), filters: HashMap::new() }
    }

    /// The last version holds while the file is missing or unreadable.
    pub fn current(&mut self) -> Rc<DnsPolicy> {
        let stamp = fs::metadata(&self.path).ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()));
        let read = || serde_json::from_slice::<DnsPolicy>(&fs::read(&self.path).ok()?).ok();
        if let Some(policy) = (stamp != self.stamp).then(read).flatten() {
            let filters = self.policy.filters.iter().chain(&policy.filters);
            self.filters = filters.map(|names| (names.id(), names.clone())).collect();
            (self.stamp, self.policy) = (stamp, policy.into());
        }
        self.policy.clone()
    }

    /// The names that the programs mean by `id`. Zero is all, and what is not known is none.
    pub fn filter(&mut self, id: u64) -> Option<Patterns> {
        if id == 0 {
            return Some(Patterns::any());
        }
        if !self.filters.contains_key(&id) {
            self.current();
        }
        self.filters.get(&id).cloned()
    }
}

#[test]
fn a_filter_lasts_for_one_more_version_and_through_a_lost_file() {
    let directory = tempfile::tempdir().unwrap();
    let (path, draft) = (directory.path().join("policy"), directory.path().join("draft"));
    let mut file = PolicyFile::new(&path);
    let [first, second, third] = ["a.io", "b.io", "c.io"].map(|name| {
        let names = Patterns::from_iter(bootlace_model::dns_patterns::Pattern::new(name));
        let policy = DnsPolicy { filters: [names.clone()].into(), ..DnsPolicy::default() };
        fs::write(&draft, serde_json::to_vec(&policy).unwrap())
            .and_then(|()| fs::rename(&draft, &path))
            .unwrap();
        assert_eq!(file.filter(names.id()), Some(names.clone()));
        names
    });
    fs::remove_file(&path).unwrap();
    assert_eq!(
        [&first, &second, &third].map(|names| file.filter(names.id())),
        [None, Some(second), Some(third)]
    );
}
