//! The checker, from files on disk to the text that a user sees.

mod cases;
mod doctor;
mod fuzz;
mod input;
mod migrate;
mod scenarios;
mod support;
