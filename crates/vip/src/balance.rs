//! Which API servers the holder spreads connections over. It learns of them from the backups, not from the API.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::health::Health;

/// A backup says this often that it stands by. It is forgotten after three misses, as a holder is.
pub const STANDBY_INTERVAL: Duration = Duration::from_millis(200);
const FORGOTTEN_AFTER: Duration = Duration::from_millis(700);
const MAX_BACKUPS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Servers {
    pub others: Vec<IpAddr>,
    pub includes_own: bool,
}

#[derive(Default)]
pub struct Backups(BTreeMap<IpAddr, (Health, Duration)>);

impl Backups {
    pub fn record(&mut self, server: IpAddr, health: Health, now: Duration) {
        if self.0.len() < MAX_BACKUPS || self.0.contains_key(&server) {
            self.0.insert(server, (health, now));
        }
    }

    /// The healthiest. If all fail, the holder's own gets everything.
    pub fn servers(&mut self, own: Health, now: Duration) -> Servers {
        self.0.retain(|_, (_, heard_at)| now < *heard_at + FORGOTTEN_AFTER);
        let best = self.0.values().map(|(health, _)| *health).fold(own, Health::max);
        let others = self.0.iter().filter(|(_, (health, _))| *health == best && best > Health::Failing);
        Servers { others: others.map(|(server, _)| *server).collect(), includes_own: own == best }
    }
}

#[test]
fn only_the_healthiest_that_are_still_heard_get_connections() {
    let (mut backups, [a, b]) = (Backups::default(), [1, 2].map(|last| IpAddr::from([10, 0, 0, last])));
    backups.record(a, Health::Healthy, Duration::ZERO);
    backups.record(b, Health::Listening, STANDBY_INTERVAL);
    assert_eq!(
        backups.servers(Health::Healthy, STANDBY_INTERVAL),
        Servers { others: vec![a], includes_own: true }
    );
    assert_eq!(
        backups.servers(Health::Failing, FORGOTTEN_AFTER),
        Servers { others: vec![b], includes_own: false }
    );
    backups.record(b, Health::Failing, FORGOTTEN_AFTER);
    assert_eq!(
        backups.servers(Health::Failing, FORGOTTEN_AFTER),
        Servers { others: vec![], includes_own: true }
    );
}
