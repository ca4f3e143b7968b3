//! Ports, and which of them each place is known to serve.

use std::collections::BTreeMap;
use std::fmt;

use bootlace_flows::Recent;
use serde::{Serialize, Serializer};

use crate::clock::{MEMORY, Millis};

const MOST_PLACES: usize = 20_000;
const MOST_SERVED: usize = 16;

/// Shown as `8080/TCP`, or as `ICMP` where there is no number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    pub transport: &'static str,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => f.write_str(self.transport),
            number => write!(f, "{number}/{}", self.transport),
        }
    }
}

impl Serialize for Port {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// By place, with the time of each port's latest proof.
pub struct Served(Recent<String, BTreeMap<Port, Millis>>);

impl Default for Served {
    fn default() -> Self {
        Self(Recent::new(MOST_PLACES))
    }
}

impl Served {
    pub fn note(&mut self, place: &String, port: Port, now: Millis) {
        let mut ports = self.0.remove(place).unwrap_or_default();
        ports.insert(port, now);
        if ports.len() > MOST_SERVED {
            let oldest = ports.iter().min_by_key(|(_, seen)| **seen).map(|(port, _)| *port);
            ports.retain(|port, _| Some(*port) != oldest);
        }
        self.0.insert(place.clone(), ports);
    }

    pub fn by(&self, place: &String, now: Millis) -> Vec<Port> {
        let ports = self.0.get(place).into_iter().flatten();
        ports.filter(|(_, seen)| now.saturating_sub(**seen) <= MEMORY).map(|(port, _)| *port).collect()
    }
}
