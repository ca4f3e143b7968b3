//! The peers and their sessions. A change makes a new table, so packets never wait for one.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bootlace_model::key::PublicKey;
use boringtun::noise::Tunn;
use boringtun::noise::rate_limiter::RateLimiter;
use ipnet::IpNet;

use crate::wireguard::{self, Config, PrivateKey};

/// A session's index is its peer's, and then eight bits of boringtun's own.
const SESSION_BITS: u32 = 8;

pub struct Peers {
    pub key: PrivateKey,
    pub mtu: usize,
    /// Lets every handshake through: the gate has checked it already.
    no_limit: Arc<RateLimiter>,
    by_key: HashMap<PublicKey, Arc<Peer>>,
    by_index: HashMap<u32, Arc<Peer>>,
    by_address: HashMap<IpAddr, Arc<Peer>>,
    by_cidr: BTreeMap<IpNet, Arc<Peer>>,
}

pub struct Peer {
    key: PublicKey,
    index: u32,
    config: wireguard::Peer,
    /// It takes about 10 KiB, so only a peer in use has one.
    tunnel: Mutex<Option<Box<Tunn>>>,
    greeting_due: AtomicBool,
}

impl Peers {
    pub fn new(key: &PrivateKey, config: &Config, earlier: Option<&Self>) -> Self {
        let mut peers = Self {
            key: key.clone(),
            mtu: config.mtu as usize,
            no_limit: RateLimiter::new(&key.public().0.into(), u64::MAX).into(),
            by_key: HashMap::new(),
            by_index: HashMap::new(),
            by_address: HashMap::new(),
            by_cidr: BTreeMap::new(),
        };
        for (public, wanted) in &config.peers {
            let held = earlier.and_then(|earlier| earlier.by_key.get(public));
            let same_key = earlier.is_some_and(|earlier| earlier.key.public() == key.public());
            let peer = held.filter(|held| same_key && held.config == *wanted).cloned().unwrap_or_else(|| {
                let is_taken = |index| {
                    earlier.into_iter().chain([&peers]).any(|table| table.by_index.contains_key(&index))
                };
                // At random, so that what is sent to an earlier run's sessions matches none of ours.
                let mut index = fastrand::u32(..) >> SESSION_BITS;
                while is_taken(index) {
                    index = fastrand::u32(..) >> SESSION_BITS;
                }
                let greeting_due = AtomicBool::new(earlier.is_some() && held.is_none());
                Peer { key: *public, index, config: wanted.clone(), tunnel: Mutex::new(None), greeting_due }
                    .into()
            });
            peers.by_cidr.extend(wanted.pod_cidrs.iter().map(|cidr| (*cidr, peer.clone())));
            peers.by_address.insert(wanted.endpoint.ip(), peer.clone());
            peers.by_index.insert(peer.index, peer.clone());
            peers.by_key.insert(*public, peer);
        }
        peers
    }

    pub fn all(&self) -> impl Iterator<Item = &Peer> {
        self.by_key.values().map(Arc::as_ref)
    }

    pub fn with_key(&self, key: &PublicKey) -> Option<&Peer> {
        self.by_key.get(key).map(Arc::as_ref)
    }

    pub fn with_session(&self, index: u32) -> Option<&Peer> {
        self.by_index.get(&(index >> SESSION_BITS)).map(Arc::as_ref)
    }

    pub fn at(&self, address: IpAddr) -> Option<&Peer> {
        self.by_address.get(&address).map(Arc::as_ref)
    }

    /// Pod CIDRs do not overlap, so only the last one that starts before `pod` can hold it.
    pub fn owning(&self, pod: IpAddr) -> Option<&Peer> {
        let (cidr, peer) = self.by_cidr.range(..=IpNet::from(pod)).next_back()?;
        cidr.contains(&pod).then_some(peer)
    }

    /// Runs `work` on the peer's tunnel, which is made if there is none.
    pub fn tunnel<T>(&self, peer: &Peer, work: impl FnOnce(&mut Tunn) -> T) -> T {
        work(peer.tunnel().get_or_insert_with(|| {
            let (secret, limiter) = (self.key.secret.clone(), Some(self.no_limit.clone()));
            Tunn::new(secret, peer.key.0.into(), None, None, peer.index, limiter).into()
        }))
    }
}

impl Peer {
    pub fn endpoint(&self) -> SocketAddr {
        self.config.endpoint
    }

    pub fn owns(&self, pod: IpAddr) -> bool {
        self.config.pod_cidrs.iter().any(|cidr| cidr.contains(&pod))
    }

    pub fn tunnel(&self) -> MutexGuard<'_, Option<Box<Tunn>>> {
        self.tunnel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks for a handshake, unless there is a session by then.
    pub fn greet(&self) {
        self.greeting_due.store(true, Ordering::Relaxed);
    }

    pub fn take_greeting(&self) -> bool {
        self.greeting_due.swap(false, Ordering::Relaxed)
    }
}
