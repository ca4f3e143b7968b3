//! A probe that is repeated, and how it has fared.

use std::time::Duration;

use super::probe::{ANSWER_TIME, Outcome, Probe};

pub const FAST: Duration = ANSWER_TIME;
pub const SLOW: Duration = Duration::from_secs(5);
/// The deadline of something that only an event can make due.
pub const NEVER: Duration = Duration::MAX;
const MISSES_TO_FAIL: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Series {
    pub probe: Probe,
    /// Both count in a row.
    pub hits: u32,
    pub misses: u32,
    pub ever_answered: bool,
    sent_at: Option<Duration>,
    is_awaited: bool,
}

impl Series {
    pub fn new(probe: Probe) -> Self {
        Self { probe, hits: 0, misses: 0, ever_answered: false, sent_at: None, is_awaited: false }
    }

    /// A series for each of `probes`. Those that are among `held` keep their history.
    pub fn carry_over(held: &[Self], probes: impl IntoIterator<Item = Probe>) -> Vec<Self> {
        let series =
            |probe| held.iter().copied().find(|held| held.probe == probe).unwrap_or(Self::new(probe));
        probes.into_iter().map(series).collect()
    }

    pub fn is_unsent(&self) -> bool {
        self.sent_at.is_none()
    }

    pub fn has_failed(&self) -> bool {
        self.misses >= MISSES_TO_FAIL
    }

    /// Ignores the outcomes of other probes.
    pub fn record(&mut self, probe: &Probe, outcome: Outcome) {
        if self.probe != *probe {
            return;
        }
        self.is_awaited = false;
        (self.hits, self.misses) = match outcome {
            Outcome::Answered => (self.hits.saturating_add(1), 0),
            Outcome::Lost => (0, self.misses.saturating_add(1)),
        };
        self.ever_answered |= outcome == Outcome::Answered;
    }

    /// Sends the probe if it is due, and returns when it next is.
    pub fn advance(&mut self, interval: Duration, now: Duration, send: &mut impl FnMut(Probe)) -> Duration {
        // After a first loss, find out quickly whether the path has failed.
        let interval = if self.misses > 0 && !self.has_failed() { FAST } else { interval };
        match self.sent_at {
            _ if self.is_awaited => {}
            Some(sent_at) if now < sent_at + interval => return sent_at + interval,
            _ => {
                (self.sent_at, self.is_awaited) = (Some(now), true);
                send(self.probe);
            }
        }
        NEVER
    }
}
