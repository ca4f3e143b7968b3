//! The part of the lab that runs outside the test process: as a machine's PID 1, as the server in a test pod,
//! as the benchmark's load, and as the janitor that removes a lab whose owner has gone.

pub mod agnhost;
pub mod balancer;
pub mod cgroup;
pub mod init;
pub mod janitor;
pub mod load;
pub mod runtime;
pub mod seal;
pub mod server;
pub mod sockets;
pub mod supervisor;
