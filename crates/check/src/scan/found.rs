//! What a scan comes up with.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::finding::Finding;
use crate::read::rancher::fragments::Fragment;
use crate::read::{Release, ansible, talos, terraform};
use crate::source::{Span, SyntaxError};
use crate::value::Value;

#[derive(Default)]
pub struct Found {
    pub node_configs: Vec<(PathBuf, Value)>,
    pub fragments: Vec<Fragment>,
    pub releases: Vec<Release>,
    pub objects: Vec<Value>,
    pub ansible: Vec<ansible::Project>,
    pub terraform: Vec<terraform::Project>,
    pub talos: Vec<talos::Cluster>,
    /// Files that matter and cannot be read.
    pub broken: Vec<SyntaxError>,
    /// A note for each file that looks as if it matters, and was passed over.
    pub not_read: Vec<Finding>,
    /// Commands and tasks that may never run.
    pub conditional: Stretches,
}

/// Parts of files, by where each starts.
#[derive(Default)]
pub struct Stretches(BTreeMap<(PathBuf, usize), usize>);

impl Stretches {
    pub fn add(&mut self, span: &Span) {
        self.0.insert((span.source.path.clone(), span.start), span.end);
    }

    pub fn contains(&self, span: &Span) -> bool {
        let before = self.0.range(..=(span.source.path.clone(), span.start)).next_back();
        before.is_some_and(|((path, _), end)| *path == span.source.path && span.start < *end)
    }
}
