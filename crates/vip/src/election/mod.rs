//! Who holds the address: the state machine of RFC 9568, with no sockets and no clock.
//!
//! The caller supplies advertisements and the time since the election began, and gets back what to
//! send. It must hand over all waiting advertisements before each [`Election::tick`].
//!
//! The RFC's machine is changed in these ways, none of which a standard peer can object to:
//! - A backup preempts only a less healthy holder, and only after a delay.
//! - A node listens for longer when it starts, and claims briefly before it takes the address.
//! - A holder that was stalled gives way to the node that replaced it.
//! - A holder that is outbid advertises once more, so that the winner announces the address again.

#[cfg(test)]
mod simulation;

use std::net::IpAddr;
use std::time::Duration;

use crate::health::Health;

/// The time between a holder's advertisements.
pub const INTERVAL: Duration = Duration::from_millis(100);
/// Long enough to hear a holder that advertises at VRRP's default, once a second.
const FIRST_LISTEN: Duration = Duration::from_millis(1100);
/// Backups of equal priority time out together. They settle it within this time, before either
/// draws connections that it would have to drop.
const CLAIM: Duration = Duration::from_millis(20);
/// Nodes probe their health out of step. When all fail or recover together, this covers the gap.
const PREEMPT_DELAY: Duration = Duration::from_millis(600);
/// A dead holder's kernel answers for the address for up to three seconds; announcements outlast that.
const ANNOUNCE_BURST: Duration = Duration::from_secs(4);
const ANNOUNCE_FAST: Duration = Duration::from_millis(200);
const ANNOUNCE_SLOW: Duration = Duration::from_secs(5);

/// The sender of an advertisement. The fields are in order of precedence: the greater candidate wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub priority: u8,
    pub address: IpAddr,
}

impl Candidate {
    fn health(self) -> Health {
        Health::of_priority(self.priority)
    }
}

/// What the caller must send now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Output {
    /// An advertisement with this priority.
    pub advertise: Option<u8>,
    /// A gratuitous ARP or neighbour advertisement.
    pub announce: bool,
}

#[derive(Debug)]
pub struct Election {
    me: Candidate,
    state: State,
}

#[derive(Debug)]
enum State {
    Backup { holder: Option<IpAddr>, take_over_at: Duration, healthier_since: Option<Duration> },
    Claiming { since: Duration },
    Holding { advertised_at: Duration, announce_at: Duration, burst_until: Duration },
}

impl Election {
    pub fn new(me: Candidate) -> Self {
        let take_over_at = FIRST_LISTEN + skew(me, INTERVAL);
        Self { me, state: State::Backup { holder: None, take_over_at, healthier_since: None } }
    }

    /// Whether the address belongs on this node's interface.
    pub fn holds(&self) -> bool {
        matches!(self.state, State::Holding { .. })
    }

    /// The holder's own address, as far as this node knows.
    pub fn holder(&self) -> Option<IpAddr> {
        match self.state {
            State::Backup { holder, .. } => holder,
            State::Claiming { .. } => None,
            State::Holding { .. } => Some(self.me.address),
        }
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Duration {
        match self.state {
            State::Backup { take_over_at, .. } => take_over_at,
            State::Claiming { since } => since + CLAIM,
            State::Holding { advertised_at, .. } => advertised_at + INTERVAL,
        }
    }

    pub fn set_priority(&mut self, priority: u8) {
        self.me.priority = priority;
    }

    pub fn tick(&mut self, now: Duration) -> Output {
        if now < self.deadline() {
            return Output::default();
        }
        match self.state {
            State::Backup { .. } => {
                self.state = State::Claiming { since: now };
                self.advertise(false)
            }
            State::Claiming { .. } => self.hold(now, now, now + ANNOUNCE_BURST),
            State::Holding { announce_at, burst_until, .. } => self.hold(now, announce_at, burst_until),
        }
    }

    /// Takes in an advertisement whose sender promises the next within `interval`.
    pub fn receive(&mut self, now: Duration, sender: Candidate, interval: Duration) -> Output {
        if sender.address == self.me.address {
            return Output::default();
        }
        match self.state {
            State::Backup { .. } => self.follow(now, sender, interval),
            State::Claiming { .. } if sender > self.me => self.follow(now, sender, interval),
            State::Claiming { .. } => return self.advertise(false),
            State::Holding { advertised_at, .. } => {
                let stalled = now > advertised_at + 3 * INTERVAL;
                if stalled && sender.priority != 0 && sender.health() >= self.me.health() {
                    self.follow(now, sender, interval);
                } else if sender > self.me {
                    self.follow(now, sender, interval);
                    return self.advertise(false);
                } else {
                    // The rival may have drawn neighbours to itself.
                    return self.hold(now, now, now + ANNOUNCE_BURST);
                }
            }
        }
        Output::default()
    }

    /// Leaves the election. A holder says so, and the backups need not wait for its silence.
    pub fn resign(self) -> Output {
        let active = !matches!(self.state, State::Backup { .. });
        Output { advertise: active.then_some(0), announce: false }
    }

    fn follow(&mut self, now: Duration, sender: Candidate, interval: Duration) {
        let skew = skew(self.me, interval);
        if sender.priority == 0 {
            self.state = State::Backup { holder: None, take_over_at: now + skew, healthier_since: None };
            return;
        }
        let since = match self.state {
            State::Backup { healthier_since: Some(since), .. } => since,
            _ => now,
        };
        let healthier_since = (self.me.health() > sender.health()).then_some(since);
        // Past the delay, a less healthy holder's advertisements no longer put off the takeover.
        let last_counted = healthier_since.map_or(now, |since| now.min(since + PREEMPT_DELAY));
        let take_over_at = last_counted + 3 * interval + skew;
        self.state = State::Backup { holder: Some(sender.address), take_over_at, healthier_since };
    }

    fn hold(&mut self, now: Duration, mut announce_at: Duration, burst_until: Duration) -> Output {
        let announce = now >= announce_at;
        if announce {
            announce_at = now + if now < burst_until { ANNOUNCE_FAST } else { ANNOUNCE_SLOW };
        }
        self.state = State::Holding { advertised_at: now, announce_at, burst_until };
        self.advertise(announce)
    }

    fn advertise(&self, announce: bool) -> Output {
        Output { advertise: Some(self.me.priority), announce }
    }
}

/// The higher a backup's priority, the sooner it speaks.
fn skew(me: Candidate, interval: Duration) -> Duration {
    interval * (256 - u32::from(me.priority)) / 256
}
