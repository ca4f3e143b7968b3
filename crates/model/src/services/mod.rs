//! Computes a node's frontends and backends from Services, EndpointSlices and pods' host ports.
//!
//! Each [`Owner`] (a Service or a pod) *claims* addresses and ports (`frontends`). `admission` refuses the reserved
//! ones, `claims` resolves conflicts between owners, and `quota` cuts what does not fit in the BPF maps. `table`
//! repeats these steps for only the owners that a change affects.

mod admission;
mod backends;
mod balanced;
mod claims;
mod frontends;
pub mod maglev;
mod owner;
mod quota;
mod refusal;
mod table;

pub use admission::PROXY_HEALTH_PORT;
pub use backends::Topology;
pub use balanced::Balanced;
pub use frontends::{Balancing, Clients, Frontend, FrontendKey, HostPort};
pub use owner::{Owner, is_kubernetes_service};
pub use quota::Cut;
pub use table::{HealthCheck, ServiceTable};

#[cfg(test)]
mod tests;
