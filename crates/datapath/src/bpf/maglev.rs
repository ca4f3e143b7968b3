//! Keeps the Maglev tables that frontends refer to. A table is named by its backends, so it never changes.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;

use bootlace_model::services::maglev;

use super::maps::Maps;
use super::table::{Table, WriteError};
use crate::layout::{MAGLEV_SIZE, MaglevTable, frontend, frontend_key};

pub(super) struct MaglevTables {
    tables: Table<u64, MaglevTable>,
    /// How many frontends refer to each.
    users: HashMap<u64, usize>,
}

impl MaglevTables {
    pub fn open(maps: &Maps, frontends: &Table<frontend_key, frontend>) -> anyhow::Result<Self> {
        let mut own = Self { tables: maps.table("maglev_tables")?, users: HashMap::new() };
        own.recount(frontends)?;
        Ok(own)
    }

    /// Zero if there is nothing to choose.
    pub fn id(backends: &[SocketAddr]) -> u64 {
        if backends.len() > 1 { maglev::id(backends) } else { 0 }
    }

    pub fn has(&self, id: u64) -> bool {
        id == 0 || self.tables.get(&id).is_some()
    }

    pub fn acquire(&mut self, backends: &[SocketAddr]) -> Result<u64, WriteError> {
        let id = Self::id(backends);
        if !self.has(id) {
            let mut table = [0; _];
            table.copy_from_slice(&maglev::table(backends, MAGLEV_SIZE as usize));
            self.tables.set(&id, &table)?;
        }
        *self.users.entry(id).or_default() += 1;
        Ok(id)
    }

    pub fn release(&mut self, id: u64) {
        match self.users.get_mut(&id) {
            _ if id == 0 => {}
            Some(users) if *users > 1 => *users -= 1,
            _ => {
                self.users.remove(&id);
                self.tables.remove(&id);
            }
        }
    }

    /// Also removes the tables that a crash has left without a frontend.
    pub fn prune(&mut self, frontends: &Table<frontend_key, frontend>) -> io::Result<()> {
        self.recount(frontends)?;
        self.tables.retain(|id, _| self.users.contains_key(id))
    }

    fn recount(&mut self, frontends: &Table<frontend_key, frontend>) -> io::Result<()> {
        self.users.clear();
        frontends.scan(|_, frontend| *self.users.entry(frontend.maglev_table).or_default() += 1)
    }
}
