//! ConfigMaps that are read whole.

use bootlace_model::settings::ConfigMapData;
use serde::Deserialize;

use super::{Converted, Metadata, read};

pub fn config_map(json: &str) -> Option<Converted<ConfigMapData>> {
    #[derive(Deserialize)]
    struct Wire {
        metadata: Metadata,
        data: Option<ConfigMapData>,
    }
    let convert = |Wire { metadata, data }| metadata.with(Some(Some(data.unwrap_or_default())));
    read(json, convert, |_, _| None).map(Converted::flatten)
}
