//! Keeps a record of each endpoint on disk, for the next run.

use std::collections::BTreeSet;

use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::{Seen, Version};

use super::controller::{Context, Controller, not_saved};
use crate::notifications::Notified;
use crate::store::endpoints::EndpointStore;

pub struct Records {
    store: EndpointStore,
    /// The veths' indices of the endpoints that lack a copy.
    unsaved: BTreeSet<u32>,
    seen_endpoints: Seen,
    seen_files: Seen,
}

impl Records {
    pub fn new(store: EndpointStore) -> Self {
        Self { store, unsaved: BTreeSet::new(), seen_endpoints: Seen::default(), seen_files: Seen::default() }
    }
}

impl Controller for Records {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        node.endpoints.version() + notified.state_files
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let endpoints = &cx.node.endpoints;
        let is_touched = self.seen_files.update(cx.notified.state_files);
        let changes = endpoints.all.changes(&mut self.seen_endpoints).or_all_if(is_touched);
        let mut changed = changes.keys(|| endpoints.all.keys().copied());
        changed.append(&mut self.unsaved);

        let mut conditions = Conditions::default();
        let mut first_error = self.store.forget_others(endpoints).err();
        for endpoint in changed.iter().filter_map(|index| endpoints.all.get(index)) {
            let Err(unsaved) = self.store.save(endpoint) else { continue };
            self.unsaved.insert(endpoint.link.index);
            if unsaved.has_a_copy {
                first_error.get_or_insert(unsaved.error);
            } else {
                // The next run would cut this pod off, so its ADD must fail.
                conditions.problems.push((Some(endpoint.subject()), not_saved(&unsaved.error)));
            }
        }
        let problems = first_error.iter().map(not_saved).chain(self.store.problems().cloned());
        conditions.problems.extend(problems.map(|problem| (None, problem)));
        conditions
    }
}
