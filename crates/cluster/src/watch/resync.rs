//! When to list a collection again.
//!
//! A watch cannot tell that etcd was restored: the revisions that it has seen are simply used a second time.
//! Only a list shows it. Lists are dear and every node makes them, so the larger a collection is, the rarer they
//! are and the wider they are spread.

use std::time::Duration;

const SHORTEST_PERIOD: Duration = Duration::from_secs(30);
const PERIOD_PER_OBJECT: Duration = Duration::from_secs(1);
/// A list of few objects is still dear if the server is busy, or skips many others.
const PERIOD_PER_LIST_TIME: u32 = 100;
const SHORTEST_SPREAD: Duration = Duration::from_secs(2);
const SPREAD_PER_OBJECT: Duration = Duration::from_millis(10);
const LONGEST_SPREAD: Duration = Duration::from_secs(300);

/// What the last list took.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub objects: u32,
    pub time: Duration,
}

impl Cost {
    /// The longest wait while the watch is unbroken.
    pub fn period(self) -> Duration {
        SHORTEST_PERIOD + PERIOD_PER_OBJECT * self.objects + self.time * PERIOD_PER_LIST_TIME
    }

    /// The longest wait after a break, which many nodes may have had at once.
    pub fn spread(self) -> Duration {
        LONGEST_SPREAD.min(SHORTEST_SPREAD + SPREAD_PER_OBJECT * self.objects)
    }
}

/// Versions that are no numbers cannot be compared.
pub fn is_later(version: &str, than: &str) -> bool {
    matches!((version.parse::<u64>(), than.parse::<u64>()), (Ok(version), Ok(than)) if version > than)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dear_lists_are_rare_and_spread_out() {
        let seconds = |objects, time| {
            let cost = Cost { objects, time: Duration::from_millis(time) };
            (cost.period().as_secs(), cost.spread().as_secs())
        };
        assert_eq!(seconds(10, 5), (40, 2));
        assert_eq!(seconds(10, 3000), (340, 2));
        assert_eq!(seconds(10_000, 1000), (10_130, 102));
        assert_eq!(seconds(150_000, 30_000), (153_030, 300));
    }

    #[test]
    fn versions_compare_as_numbers() {
        assert!(is_later("100", "99"));
        assert!(!is_later("99", "100") && !is_later("99", "99") && !is_later("b", "a") && !is_later("1", ""));
    }
}
