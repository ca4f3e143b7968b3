//! A change that a finding proposes, and where in a file it goes.

use crate::value::Slot;

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Set { place: Place, value: String },
    Rename { place: Place, key: String },
}

/// Where a new value would be written.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    At(Slot),
    /// The keys of `path` are missing from the map that holds `sibling`.
    Beside {
        sibling: Slot,
        path: String,
    },
    Nowhere,
}
