//! Records what a pod has looked up, and opens those addresses to it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use bootlace_datapath::bpf::DnsMaps;
use bootlace_datapath::uptime;
use bootlace_model::dns_patterns::{LONGEST_NAME, name_id};
use bootlace_model::policy::names::{DnsPolicy, GRACE, LONGEST_TTL, MAX_RECORDS_PER_POD, ProxiedPod, Record};

use crate::Proxy;
use crate::message::Answer;

type Keys = HashSet<(IpAddr, u64)>;

/// The keys of each pod's records, by its device. The agent may have removed some since.
pub struct Learnt(HashMap<u32, Keys>);

impl FromIterator<Record> for Learnt {
    fn from_iter<I: IntoIterator<Item = Record>>(records: I) -> Self {
        let mut by_device: HashMap<u32, Keys> = HashMap::new();
        for record in records {
            by_device.entry(record.device).or_default().insert(key_of(&record));
        }
        Self(by_device)
    }
}

impl Learnt {
    pub fn keep_pods_of(&mut self, policy: &DnsPolicy) {
        let devices: HashSet<_> = policy.pods.values().map(|pod| pod.device).collect();
        self.0.retain(|device, _| devices.contains(device));
    }
}

/// What cannot be written stays closed, and the agent reports the full map.
pub fn learn(proxy: &Proxy, client: IpAddr, Answer { question, addresses }: &Answer) {
    if addresses.is_empty() || question.name.len() > LONGEST_NAME {
        return;
    }
    let policy = proxy.policy.borrow_mut().current();
    let Some(pod) = policy.pods.get(&client) else { return };
    let mut learnt = proxy.learnt.borrow_mut();
    let keys = learnt.0.entry(pod.device).or_default();
    if keys.len() + addresses.len() > MAX_RECORDS_PER_POD {
        make_room(&proxy.maps, pod, keys);
    }
    let now = uptime().as_secs() as u32;
    let records = addresses.iter().map(|&(address, ttl)| Record {
        device: pod.device,
        address,
        name: question.name.as_str().into(),
        expires: now + ttl.min(LONGEST_TTL) + GRACE,
        is_in_use: false,
    });
    let records: Vec<_> = records.filter(|record| proxy.maps.add_record(record).is_ok()).collect();
    keys.extend(records.iter().map(key_of));
    // Read again after the records are stored: see `DnsMaps`.
    if let Some(pod) = proxy.policy.borrow_mut().current().pods.get(&client) {
        let _ = proxy.maps.add_grants(&pod.grants(&records));
    }
}

fn make_room(maps: &DnsMaps, pod: &ProxiedPod, keys: &mut Keys) {
    let mut records =
        keys.iter().filter_map(|&(address, name)| maps.record(pod.device, address, name)).collect();
    let evicted = pod.evict(&mut records);
    let kept = pod.grants(&records);
    evicted.iter().for_each(|record| maps.remove_record(record));
    pod.grants(&evicted)
        .keys()
        .filter(|grant| !kept.contains_key(grant))
        .for_each(|it| maps.remove_grant(it));
    *keys = records.iter().map(key_of).collect();
}

fn key_of(record: &Record) -> (IpAddr, u64) {
    (record.address, name_id(&record.name))
}
