//! A kernel of sorts, changed by commands that resemble those of `ip`.

use anyhow::{Context, Result};
use bootlace_model::host::{Device, MAIN_TABLE, NextHop, Route, Rule, Snapshot};
use bootlace_model::net::Family;
use ipnet::IpNet;

pub struct Kernel(pub Snapshot);

/// The word after `keyword`.
pub fn option<'a>(words: &[&'a str], keyword: &str) -> Option<&'a str> {
    words.windows(2).find(|pair| pair[0] == keyword).map(|pair| pair[1])
}

impl Kernel {
    pub fn new() -> Self {
        let rules = Family::BOTH.map(|family| Rule::lookup(family, 32766, MAIN_TABLE)).into();
        Self(Snapshot { rules, ..Snapshot::default() })
    }

    /// Returns its index.
    pub fn ensure_device(&mut self, name: &str) -> u32 {
        self.index_of(name).unwrap_or_else(|_| {
            let index = self.0.devices.iter().map(|device| device.index).max().unwrap_or(0) + 1;
            let (name, mtu) = (name.into(), 1500);
            self.0.devices.push(Device {
                index,
                name,
                mtu,
                up: true,
                has_link_header: true,
                ..Device::default()
            });
            index
        })
    }

    pub fn remove_device(&mut self, name: &str) {
        if let Ok(index) = self.index_of(name) {
            self.0.devices.retain(|device| device.index != index);
            self.0.routes.retain(|route| !route.uses(index));
        }
    }

    /// `NAME ADDRESS/LENGTH [mtu N]`, with the route to its subnet.
    pub fn link(&mut self, name: &str, address: &str, options: &[&str]) -> Result<()> {
        let (index, net): (_, IpNet) = (self.ensure_device(name), address.parse()?);
        let device =
            self.0.devices.iter_mut().find(|device| device.index == index).context("it was just made")?;
        (device.addresses, device.mtu) =
            (vec![net.into()], option(options, "mtu").unwrap_or("1500").parse()?);
        self.route(&net.trunc().to_string(), &["dev", name])
    }

    /// `DESTINATION dev NAME [via GATEWAY] [table N]`.
    pub fn route(&mut self, destination: &str, options: &[&str]) -> Result<()> {
        let device = self.index_of(option(options, "dev").context("it needs a `dev`")?)?;
        let next_hop = NextHop { device, gateway: option(options, "via").map(str::parse).transpose()? };
        let table = option(options, "table").map_or(Ok(MAIN_TABLE), str::parse)?;
        let route =
            Route { table, metric: 0, ..Route::own(destination.parse::<IpNet>()?, Some(next_hop), None) };
        self.0
            .routes
            .retain(|held| (held.table, held.destination, held.metric) != (table, route.destination, 0));
        self.0.routes.push(route);
        Ok(())
    }

    /// Consults `table` before the main one.
    pub fn rule(&mut self, table: u32) {
        self.0.rules.insert(0, Rule::lookup(Family::V4, 100, table));
    }

    fn index_of(&self, name: &str) -> Result<u32> {
        let device = self.0.devices.iter().find(|device| device.name == name);
        Ok(device.with_context(|| format!("there is no device {name}"))?.index)
    }
}
