//! Writes a node's flows as lines of JSON, as Hubble's exporter does.

mod rotation;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bootlace_model::settings::StaticExport;
use futures::StreamExt;
use prost_reflect::DynamicMessage;

use self::rotation::RotatedFile;
use crate::api::flow::FlowFilter;
use crate::api::observer::get_flows_response::ResponseTypes;
use crate::api::observer::{GetFlowsRequest, GetFlowsResponse};
use crate::api::{FieldMask, Mask, reflect, timestamp, to_json};
use crate::filter::Query;
use crate::store::Store;

const FLOWS_PER_WRITE: usize = 256;
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub struct Exporter {
    query: Query,
    mask: Mask,
    /// `None` is standard output.
    file: Option<RotatedFile>,
}

impl Exporter {
    pub fn new(settings: &StaticExport, node: &str) -> anyhow::Result<Self> {
        let request = GetFlowsRequest {
            follow: true,
            since: Some(timestamp(0)),
            whitelist: filters(&settings.allow_list).context("allowList")?,
            blacklist: filters(&settings.deny_list).context("denyList")?,
            ..GetFlowsRequest::default()
        };
        let query = Query::new(&request, node).map_err(|status| anyhow!("{}", status.message()))?;
        let mask = Mask::new(Some(FieldMask { paths: settings.field_mask.clone() }))
            .map_err(|it| anyhow!("{}", it.message()))?;
        Ok(Self { query, mask, file: (settings.file_path != "stdout").then(|| RotatedFile::new(settings)) })
    }

    /// It blocks on the disk, so it needs a thread of its own. `report` hears how many flows each write has lost.
    pub async fn run(self, store: Arc<Store>, mut report: impl FnMut(u64, io::Result<()>)) {
        let Self { query, mask, mut file } = self;
        let mut batches = std::pin::pin!(store.answer(query, FOREVER).ready_chunks(FLOWS_PER_WRITE));
        while let Some(batch) = batches.next().await {
            let (mut text, mut flows, mut overwritten) = (String::new(), 0, 0);
            for mut response in batch {
                match &mut response.response_types {
                    Some(ResponseTypes::Flow(flow)) => mask.apply(flow),
                    Some(ResponseTypes::LostEvents(loss)) => overwritten += loss.num_events_lost,
                    _ => continue,
                }
                flows += u64::from(GetFlowsResponse::flow(&response).is_some());
                text.extend([&*to_json(&response), "\n"]);
            }
            let written = match &mut file {
                Some(file) => file.append(text.as_bytes()),
                None => io::stdout().write_all(text.as_bytes()),
            };
            report(overwritten + if written.is_ok() { 0 } else { flows }, written);
        }
    }
}

/// Each is a filter in JSON. A field that Bootlace lacks is refused, since skipping it would select other flows.
fn filters(texts: &[String]) -> anyhow::Result<Vec<FlowFilter>> {
    let empty = reflect("flow.FlowFilter", &[]).context("there is no such message")?;
    let parse = |text: &String| {
        let descriptor = prost_reflect::ReflectMessage::descriptor(&empty);
        let message = DynamicMessage::deserialize(descriptor, &mut serde_json::Deserializer::from_str(text));
        Ok(message.with_context(|| format!("{text:?} is no flow filter"))?.transcode_to()?)
    };
    texts.iter().map(parse).collect()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::{Value, json};

    use super::*;
    use crate::Metrics;
    use crate::testing::{denied, event_of, store_of, syn};

    /// Returns how many flows were lost, of one forwarded and one dropped.
    fn export(settings: &StaticExport) -> u64 {
        let (store, mut lost) =
            (store_of(Metrics::default(), [syn(), denied()].map(|it| event_of(it, b""))), 0);
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let mut run =
                Exporter::new(settings, "n1").unwrap().run(store, |count, _| lost += count).boxed_local();
            (0..10).for_each(|_| assert!((&mut run).now_or_never().is_none()));
        });
        lost
    }

    #[test]
    fn the_filters_and_the_mask_choose_what_is_written() {
        let directory = tempfile::tempdir().unwrap();
        let settings = StaticExport {
            file_path: directory.path().join("new/flows.log").to_string_lossy().into(),
            allow_list: vec![r#"{"source_pod": ["shop/"]}"#.into()],
            deny_list: vec![r#"{"verdict": ["FORWARDED"]}"#.into()],
            field_mask: vec!["verdict".into(), "source.pod_name".into()],
            ..StaticExport::default()
        };
        assert_eq!(export(&settings), 0);
        let line: Value =
            serde_json::from_str(&std::fs::read_to_string(&settings.file_path).unwrap()).unwrap();
        assert_eq!(line["flow"], json!({"verdict": "DROPPED", "source": {"pod_name": "cart-1"}}));

        let unknown = StaticExport { allow_list: vec![r#"{"http_url": ["x"]}"#.into()], ..settings };
        assert!(format!("{:#}", Exporter::new(&unknown, "n1").err().unwrap()).contains("http_url"));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn flows_that_cannot_be_written_are_counted() {
        assert_eq!(export(&StaticExport { file_path: "/dev/full".into(), ..StaticExport::default() }), 2);
    }
}
