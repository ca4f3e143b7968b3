//! The two clusters that boot once.

use std::sync::{PoisonError, RwLock};

use anyhow::Result;
use bootlace_lab::{Families, Family, Lab, Service, Spec, artifacts};
use serde_json::{Value, json};

use crate::support::explain_failure;

pub static TUNNEL: Shared = Shared::new(|| {
    let metrics = ["dns:query;ignoreAAAA", "drop:sourceContext=namespace", "tcp", "flow", "icmp", "http"];
    json!({"routingMode": "tunnel", "crds": {"cilium": true, "clusterNetworkPolicy": true}, "hubble": {"http": {"enabled": true}, "metrics": {"enabled": metrics}}})
});

pub static NATIVE: Shared = Shared::new(|| {
    json!({
        "routingMode": "native",
        "autoDirectNodeRoutes": true,
        "ipv4NativeRoutingCIDR": Family::V4.pod_range(),
        "ipv6NativeRoutingCIDR": Family::V6.pod_range(),
        // With a typo, which must cause only a warning.
        "hubble": {"metrics": {"enabled": ["dsn:query", "drop"]}},
    })
});

/// Runs a test on [`TUNNEL`], then on [`NATIVE`].
pub fn both_modes(test: impl Fn(&Lab) -> Result<()>) -> Result<()> {
    TUNNEL.test(&test).map_err(|error| error.context("in tunnel mode"))?;
    NATIVE.test(&test).map_err(|error| error.context("in native mode"))
}

/// A healthy cluster that lasts from its first use until the tests end.
///
/// It has three dual-stack nodes on a network with an MTU of 1450. The Service `web` leads to the pods `web-0`
/// and `web-1` on n1, and `web-2` on n2. Tests name their own objects after themselves, and leave n3 free of pods
/// unless they run [`alone`](Self::alone).
pub struct Shared {
    values: fn() -> Value,
    lab: RwLock<Option<Lab>>,
}

impl Shared {
    pub const fn new(values: fn() -> Value) -> Self {
        Self { values, lab: RwLock::new(None) }
    }

    pub fn values(&self) -> Value {
        (self.values)()
    }

    /// Runs a test that disturbs no other.
    pub fn test(&self, test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
        loop {
            if let Some(lab) = &*self.lab.read().unwrap_or_else(PoisonError::into_inner) {
                return explain_failure(lab, test);
            }
            self.alone(|_| Ok(()))?;
        }
    }

    /// Runs a test that breaks something and mends it. If it fails, the next test gets a new cluster.
    pub fn alone(&self, test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
        let mut slot = self.lab.write().unwrap_or_else(PoisonError::into_inner);
        let lab = slot.take().map_or_else(|| self.boot(), Ok)?;
        explain_failure(&lab, |lab| test(lab).and_then(|()| lab.await_healthy()))?;
        *slot = Some(lab);
        Ok(())
    }

    fn boot(&self) -> Result<Lab> {
        artifacts::Product::current()?;
        let lab = Lab::boot(Spec { families: Families::Dual, mtu: 1450, ..Spec::default() })?;
        explain_failure(&lab, |lab| {
            lab.install(&self.values())?;
            lab.apply_service(&Service::manifest("web"))?;
            lab.await_healthy()?;
            lab.servers_on("web", [1, 1, 2]).map(drop)
        })?;
        Ok(lab)
    }
}
