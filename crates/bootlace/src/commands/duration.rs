//! Durations in flags.

use std::time::Duration;

/// Reads `90`, `90s`, `5m` or `1h`.
pub fn parse(text: &str) -> Result<Duration, String> {
    let units = [("h", 3600), ("m", 60), ("s", 1), ("", 1)];
    let read = |(suffix, seconds)| Some(u64::from(text.strip_suffix(suffix)?.parse::<u32>().ok()?) * seconds);
    units.into_iter().find_map(read).map(Duration::from_secs).ok_or_else(|| "write it like 90s or 5m".into())
}

#[test]
fn durations_are_read_as_kubectl_writes_them() {
    assert_eq!(["90", "90s", "2m"].map(|text| parse(text).unwrap().as_secs()), [90, 90, 120]);
    assert!(["", "-1s", "5ms", "99999999999h"].iter().all(|text| parse(text).is_err()));
}
