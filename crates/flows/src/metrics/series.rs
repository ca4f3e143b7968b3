//! A family of series whose number is bounded.
//!
//! `prometheus-client`'s own `Family` can neither refuse a new series nor find the stale ones.

use std::collections::HashMap;
use std::fmt::{self, Display, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prometheus_client::encoding::{
    EncodeLabel, EncodeLabelSet, EncodeMetric, LabelSetEncoder, MetricEncoder,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::api::SECOND;

pub const MAX_SERIES: usize = 2048;
/// Only a full family evicts, and only series that have not changed for this long.
const STALE_AFTER: u64 = 600 * SECOND;
/// Prometheus' default, in seconds.
const BUCKETS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// Names and values in one reusable buffer, so that counting in an existing series allocates nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels {
    text: String,
    /// Where each label's name starts, where its value starts, and where that ends.
    bounds: Vec<[usize; 3]>,
}

impl Labels {
    pub fn clear(&mut self) {
        self.text.clear();
        self.bounds.clear();
    }

    pub fn add(&mut self, name: &str, value: impl Display) -> &mut Self {
        let start = self.text.len();
        let _ = write!(self.text, "{name}{value}");
        self.bounds.push([start, start + name.len(), self.text.len()]);
        self
    }
}

impl EncodeLabelSet for Labels {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        self.bounds.iter().try_for_each(|&[name, value, end]| {
            (&self.text[name..value], &self.text[value..end]).encode(encoder.encode_label())
        })
    }
}

#[derive(Clone, Debug)]
pub struct Family {
    kind: MetricType,
    table: Arc<Mutex<Table>>,
}

#[derive(Debug, Default)]
struct Table {
    series: HashMap<Labels, Series>,
    swept_at: u64,
}

#[derive(Debug)]
struct Series {
    value: Value,
    changed_at: u64,
}

#[derive(Debug)]
enum Value {
    Counter(Counter),
    Histogram(Histogram),
}

impl Family {
    /// A counter if the name ends in `_total`, else a histogram of seconds.
    pub fn register(registry: &mut Registry, name: &str, help: &str) -> Self {
        let (name, kind) = match name.strip_suffix("_total") {
            Some(stem) => (stem, MetricType::Counter),
            None => (name, MetricType::Histogram),
        };
        let family = Self { kind, table: Arc::default() };
        registry.register(name, help, family.clone());
        family
    }

    /// Adds to a counter, or gives a histogram a duration in nanoseconds.
    pub fn record(&self, labels: &Labels, time: u64, amount: u64) {
        let mut table = self.lock();
        let series = match table.series.get_mut(labels) {
            Some(series) => series,
            None => table.insert(labels, time, self.kind),
        };
        series.changed_at = time;
        match &series.value {
            Value::Counter(counter) => _ = counter.inc_by(amount),
            Value::Histogram(histogram) => histogram.observe(amount as f64 / SECOND as f64),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// Without room, this gives the overflow series, so that sums stay right.
    fn insert(&mut self, labels: &Labels, time: u64, kind: MetricType) -> &mut Series {
        if self.series.len() >= MAX_SERIES && time.abs_diff(self.swept_at) > STALE_AFTER / 10 {
            self.swept_at = time;
            self.series.retain(|_, series| time.abs_diff(series.changed_at) < STALE_AFTER);
        }
        let mut key = Labels::default();
        match self.series.len() < MAX_SERIES {
            true => key.clone_from(labels),
            false => _ = key.add("overflow", true),
        }
        self.series.entry(key).or_insert_with(|| {
            let value = match kind {
                MetricType::Histogram => Value::Histogram(Histogram::new(BUCKETS)),
                _ => Value::Counter(Counter::default()),
            };
            Series { value, changed_at: time }
        })
    }
}

impl EncodeMetric for Family {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let table = self.lock();
        let mut all: Vec<_> = table.series.iter().collect();
        all.sort_by_key(|(labels, _)| *labels);
        all.into_iter().try_for_each(|(labels, series)| match &series.value {
            Value::Counter(counter) => counter.encode(encoder.encode_family(labels)?),
            Value::Histogram(histogram) => histogram.encode(encoder.encode_family(labels)?),
        })
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}
