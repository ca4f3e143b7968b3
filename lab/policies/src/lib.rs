//! Random policies, and a naive evaluator to compare the real one with.
//!
//! Both work on the API's JSON, and share no code with the product.

mod naive;
mod random;

pub use naive::Cluster;
pub use random::Dice;
