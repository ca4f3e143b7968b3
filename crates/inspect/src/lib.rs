//! Looks at a running Bootlace from outside: its [`status`], its [`bgp`] sessions, its [`connectivity`] and its [`policy`] verdicts.
//!
//! Each returns a result that serializes as its command's JSON, and renders as lines of text. Nothing here prints.

mod agents;
pub mod bgp;
pub mod bundle;
pub mod connectivity;
pub mod installation;
pub mod policy;
pub mod probe;
pub mod status;
pub mod text;

/// Takes a line of progress, or a note, for the user.
pub type Progress = fn(&str);
