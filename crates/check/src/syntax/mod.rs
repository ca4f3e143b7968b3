//! The languages that configuration is written in, each read into [`crate::value::Value`].

pub mod embedded;
pub mod emit;
pub mod hcl;
pub mod jinja;
pub mod patch;
pub mod shell;
pub mod template;
pub mod yaml;
