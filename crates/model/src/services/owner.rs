//! Who claims a frontend.

use std::fmt;

use smol_str::SmolStr;

use crate::objects::{Name, Service};

/// A Service, or a pod with host ports. Older Services sort first, and so win ties.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    created: SmolStr,
    pub name: Name,
    /// Set for a pod.
    pub veth: Option<Box<str>>,
}

impl Owner {
    pub(super) fn service(name: &Name, service: &Service) -> Self {
        Self { created: (*service.created).into(), name: name.clone(), veth: None }
    }

    pub(super) fn pod(name: &Name, veth: &str) -> Self {
        Self { created: SmolStr::default(), name: name.clone(), veth: Some(veth.into()) }
    }

    pub fn kind(&self) -> &'static str {
        if self.veth.is_some() { "Pod" } else { "Service" }
    }

    /// The namespace whose quota it uses. The `kubernetes` Service has one to itself, which sorts first.
    pub(super) fn quota_namespace(&self) -> &str {
        if self.veth.is_none() && is_kubernetes_service(&self.name) { "" } else { &self.name.namespace }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.name)
    }
}

pub fn is_kubernetes_service(service: &Name) -> bool {
    (&*service.namespace, &*service.name) == ("default", "kubernetes")
}
