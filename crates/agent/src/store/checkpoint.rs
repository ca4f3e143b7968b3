//! The node's last state, which is valid only together with the maps that it describes.

use std::path::{Path, PathBuf};

use bootlace_model::node::Checkpoint;
use serde::{Deserialize, Serialize};

use super::{RUN_DIR, files};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    map_ids: Vec<u32>,
    node: Checkpoint,
}

fn path() -> PathBuf {
    Path::new(RUN_DIR).join("checkpoint.json")
}

pub fn exists() -> bool {
    path().exists()
}

pub fn save(node: Checkpoint, map_ids: Vec<u32>) -> anyhow::Result<()> {
    files::store_until_reboot(&path(), &Stored { map_ids, node })
}

/// `None` if a map is new. It would be empty, and programs that use it would cut off Services or lift policies.
pub fn load(map_ids: &[u32]) -> anyhow::Result<Option<Checkpoint>> {
    Ok(files::load::<Stored>(&path())?.filter(|stored| stored.map_ids == map_ids).map(|stored| stored.node))
}
