//! What the map has a box for.

use serde::Serialize;

use crate::text::text;
use bootlace_flows::api::flow::{Endpoint, Service};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Place {
    /// Such as `workload/shop/cart`.
    pub id: String,
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Workload,
    Service,
    Namespace,
    Nodes,
    /// Addresses of the cluster that no known pod has.
    Unknown,
    /// Whoever connects from outside. Apart from [`Self::World`], so that the map reads from left to right.
    Clients,
    /// Outside addresses without a name.
    World,
    /// Outside addresses that a pod looked up by this name.
    Name,
}

impl Place {
    fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let (namespace, name) = (text(namespace), text(name));
        let id = format!("{}/{namespace}/{name}", format!("{kind:?}").to_lowercase());
        Self { id, kind, namespace, name }
    }

    pub fn client(end: &Endpoint) -> Self {
        Self::inside(end).unwrap_or_else(|| Self::new(Kind::Clients, "", "Outside clients"))
    }

    pub fn server(end: &Endpoint, names: &[String]) -> Self {
        let named = || Some(Self::new(Kind::Name, "", names.first()?.trim_end_matches('.')));
        Self::inside(end).or_else(named).unwrap_or_else(Self::world)
    }

    pub fn service(service: &Service) -> Self {
        Self::new(Kind::Service, &service.namespace, &service.name)
    }

    fn world() -> Self {
        Self::new(Kind::World, "", "Outside addresses")
    }

    fn inside(end: &Endpoint) -> Option<Self> {
        if end.labels == ["reserved:unknown"] {
            return Some(Self::new(Kind::Unknown, "", "Unknown pods"));
        }
        if end.pod_name.is_empty() {
            return (!end.node.is_empty()).then(|| Self::new(Kind::Nodes, "", "Nodes"));
        }
        let name = end.workloads.first().map_or(&end.pod_name, |workload| &workload.name);
        Some(Self::new(Kind::Workload, &end.namespace, name))
    }

    /// What stands for this place on a map of namespaces.
    pub fn region(&self) -> Self {
        match self.kind {
            Kind::Workload | Kind::Service => Self::new(Kind::Namespace, &self.namespace, &self.namespace),
            Kind::Name => Self::world(),
            _ => self.clone(),
        }
    }

    fn is(&self, id: &str) -> bool {
        let may_be_region = id.starts_with("namespace/") || id.starts_with("world/");
        self.id == id || may_be_region && self.region().id == id
    }
}

/// The way of a connection, whichever direction a packet of it took.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub client: Place,
    pub service: Option<Place>,
    /// Absent if the Service led nowhere.
    pub server: Option<Place>,
}

impl Path {
    pub fn places(&self) -> impl Iterator<Item = &Place> + Clone {
        [&self.client].into_iter().chain(&self.service).chain(&self.server)
    }

    /// An empty name stands for any.
    pub fn touches(&self, namespace: &str, id: &str) -> bool {
        (namespace.is_empty() || self.places().any(|place| place.namespace == namespace))
            && (id.is_empty() || self.places().any(|place| place.is(id)))
    }

    /// Whether it goes from one box straight to another, on either kind of map.
    pub fn crosses(&self, from: &str, to: &str) -> bool {
        self.places().zip(self.places().skip(1)).any(|(before, after)| before.is(from) && after.is(to))
    }
}
