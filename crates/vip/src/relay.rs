//! The file by which the agent hands its BGP routes to a VIP's process that has the session with its router.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use bootlace_bgp::Advertisement;
use serde::{Deserialize, Serialize};

/// The version of the format is in the name.
pub const FILE: &str = "agent-v1.routes";

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Relayed {
    /// Those that the agent's routes are for.
    pub routers: Vec<IpAddr>,
    pub advertisement: Advertisement,
}

/// With no routers, the file is removed.
pub fn write(directory: &Path, routers: Vec<IpAddr>, advertisement: &Advertisement) -> io::Result<()> {
    let path = directory.join(FILE);
    if routers.is_empty() {
        return if path.exists() { fs::remove_file(path) } else { Ok(()) };
    }
    let draft = path.with_extension("new");
    fs::create_dir_all(directory)?;
    fs::write(&draft, serde_json::to_vec(&Relayed { routers, advertisement: advertisement.clone() })?)?;
    fs::rename(draft, path)
}

/// Without an agent there are no routes.
pub fn read(directory: &Path) -> Relayed {
    fs::read(directory.join(FILE))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default()
}
