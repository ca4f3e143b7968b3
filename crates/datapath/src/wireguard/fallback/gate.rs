//! Decides which handshake messages are worth their elliptic-curve work.
//!
//! Under load a sender must first prove its address with a cookie, and each address then has a budget. So a
//! flood cannot keep a real peer out, whether or not its source is forged.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bootlace_model::key::PublicKey;
use boringtun::noise::TunnResult;
use boringtun::noise::rate_limiter::RateLimiter;

/// Both are for each second. The second is the kernel's figure.
const WITHOUT_COOKIE: u64 = 200;
const FOR_EACH_SOURCE: u32 = 20;
/// boringtun starts its own count anew no more often than this.
const PERIOD: Duration = Duration::from_secs(1);

pub enum Verdict<'a> {
    Admit,
    /// The sender gets this cookie, and may try again with it.
    Challenge(&'a [u8]),
    Ignore,
}

pub struct Gate {
    pub key: PublicKey,
    limiter: RateLimiter,
    since: Instant,
    admitted: u64,
    with_cookie: HashMap<IpAddr, u32>,
}

impl Gate {
    pub fn new(key: PublicKey) -> Self {
        let limiter = RateLimiter::new(&key.0.into(), WITHOUT_COOKIE);
        Self { key, limiter, since: Instant::now(), admitted: 0, with_cookie: HashMap::new() }
    }

    /// `message` is an initiation or a response.
    pub fn check<'a>(
        &mut self,
        source: IpAddr,
        message: &[u8],
        now: Instant,
        reply: &'a mut [u8],
    ) -> Verdict<'a> {
        if now.saturating_duration_since(self.since) > PERIOD {
            self.limiter.reset_count();
            self.with_cookie.clear();
            (self.since, self.admitted) = (Instant::now(), 0);
        }
        match self.limiter.verify_packet(Some(source), message, reply) {
            Ok(_) if self.admitted < WITHOUT_COOKIE => self.admitted += 1,
            Ok(_) => match self.with_cookie.entry(source).or_default() {
                &mut FOR_EACH_SOURCE => return Verdict::Ignore,
                count => *count += 1,
            },
            Err(TunnResult::WriteToNetwork(cookie)) => return Verdict::Challenge(cookie),
            Err(_) => return Verdict::Ignore,
        }
        Verdict::Admit
    }
}

#[test]
fn a_flood_is_held_to_its_budget_and_a_peer_still_gets_in() {
    use boringtun::noise::Tunn;

    let own = crate::wireguard::PrivateKey::from([1; 32]).public();
    let (mut gate, now, mut buffer) = (Gate::new(own), Instant::now(), [0; 256]);
    let initiation = |sender: &mut Tunn| match sender.format_handshake_initiation(&mut [0; 256], true) {
        TunnResult::WriteToNetwork(message) => message.to_vec(),
        other => panic!("{other:?}"),
    };
    let admitted = |gate: &mut Gate, source, message: &[u8]| {
        (0..1000)
            .filter(|_| matches!(gate.check(source, message, now, &mut [0; 256]), Verdict::Admit))
            .count()
    };
    let [flooder, peer] = [2, 3].map(|number| IpAddr::from([192, 0, 2, number]));
    let mut sender = Tunn::new([2; 32].into(), own.0.into(), None, None, 1, None);

    let mut for_another_key = initiation(&mut sender);
    for_another_key[120] ^= 1;
    assert_eq!(admitted(&mut gate, flooder, &for_another_key), 0);
    assert_eq!(admitted(&mut gate, flooder, &initiation(&mut sender)), WITHOUT_COOKIE as usize);
    for (source, stranger) in [(flooder, peer), (peer, flooder)] {
        let Verdict::Challenge(cookie) = gate.check(source, &initiation(&mut sender), now, &mut buffer)
        else {
            panic!("{source} got no cookie");
        };
        sender.decapsulate(None, cookie, &mut [0; 256]);
        let with_cookie = initiation(&mut sender);
        assert_eq!(admitted(&mut gate, stranger, &with_cookie), 0);
        assert_eq!(admitted(&mut gate, source, &with_cookie), FOR_EACH_SOURCE as usize);
    }
}
