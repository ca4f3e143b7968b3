//! Joins the reports that several nodes make of one connection.

use std::net::SocketAddr;

use bootlace_flows::Recent;

use crate::clock::{Millis, SECOND};
use crate::place::Place;
use crate::row::Row;

const MOST_CONNECTIONS: usize = 14_000;
/// A start that comes later than this is a new connection from the same port.
const SAME_START: Millis = 10 * SECOND;

/// The first sighting of each connection's start, by client, server and transport.
pub struct Sightings(Recent<(SocketAddr, SocketAddr, &'static str), Start>);

struct Start {
    node: String,
    time: Millis,
    service: Option<Place>,
    frontend: Option<SocketAddr>,
}

impl Default for Sightings {
    fn default() -> Self {
        Self(Recent::new(MOST_CONNECTIONS))
    }
}

impl Sightings {
    /// Marks a second node's row as a duplicate, and gives it the Service, which only the first node knows.
    pub fn join(&mut self, row: &mut Row) {
        let connection = (row.client, row.server, row.transport);
        let is_new = |start: &Start| row.starts_connection && row.time.abs_diff(start.time) > SAME_START;
        match self.0.get(&connection).filter(|start| start.node != row.node && !is_new(start)) {
            Some(start) => {
                row.is_duplicate = true;
                if row.service.is_none() {
                    (row.service, row.frontend) = (start.service.clone(), start.frontend);
                    row.path.service.clone_from(&row.service);
                }
            }
            None if row.starts_connection && !row.is_duplicate => {
                let (node, service) = (row.node.clone(), row.service.clone());
                self.0.insert(connection, Start { node, time: row.time, service, frontend: row.frontend });
            }
            None => {}
        }
    }
}
