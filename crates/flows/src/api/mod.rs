//! Hubble's messages and service, generated from `proto/`.

mod mask;
mod strict;

use std::sync::LazyLock;
use std::time::SystemTime;

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
pub use prost_types::{FieldMask, Timestamp};
pub use tonic::{Code, Status};

pub(crate) use mask::Mask;
pub(crate) use strict::StrictCodec;

#[allow(clippy::all)]
pub mod flow {
    tonic::include_proto!("flow");
}

#[allow(clippy::all)]
pub mod observer {
    tonic::include_proto!("observer");
}

#[allow(clippy::all)]
pub mod relay {
    tonic::include_proto!("relay");
}

pub(crate) const VERSION: &str = concat!("bootlace v", env!("CARGO_PKG_VERSION"));
pub const SECOND: u64 = 1_000_000_000;

/// Nanoseconds since 1970, as all times in this crate are.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}

pub fn timestamp(time: u64) -> Timestamp {
    Timestamp { seconds: (time / SECOND) as i64, nanos: (time % SECOND) as i32 }
}

/// Times beyond what fits become the first or the last that does.
pub fn nanoseconds(time: Timestamp) -> u64 {
    let wide = i128::from(time.seconds) * i128::from(SECOND) + i128::from(time.nanos);
    wide.clamp(0, u64::MAX.into()) as u64
}

/// One line, as `hubble observe -o json` prints it.
pub fn to_json(response: &observer::GetFlowsResponse) -> String {
    let mut line = Vec::new();
    let options = SerializeOptions::new().use_proto_field_name(true);
    let written = reflect("observer.GetFlowsResponse", &response.encode_to_vec()).and_then(|message| {
        message.serialize_with_options(&mut serde_json::Serializer::new(&mut line), &options).ok()
    });
    // Only a time outside the years 1 to 9999 has no JSON.
    written.and_then(|()| String::from_utf8(line).ok()).unwrap_or_else(|| "{}".into())
}

/// A message whose fields can be walked by name.
pub(crate) fn reflect(name: &str, encoded: &[u8]) -> Option<DynamicMessage> {
    static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
        let descriptors: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
        DescriptorPool::decode(descriptors).expect("the build wrote valid descriptors")
    });
    DynamicMessage::decode(POOL.get_message_by_name(name)?, encoded).ok()
}

impl observer::GetFlowsResponse {
    pub fn new(node: &str, time: u64, content: observer::get_flows_response::ResponseTypes) -> Self {
        Self { response_types: Some(content), node_name: node.into(), time: Some(timestamp(time)) }
    }

    pub fn flow(&self) -> Option<&flow::Flow> {
        match &self.response_types {
            Some(observer::get_flows_response::ResponseTypes::Flow(flow)) => Some(flow),
            _ => None,
        }
    }

    pub(crate) fn nanoseconds(&self) -> u64 {
        self.time.map_or(0, nanoseconds)
    }
}
