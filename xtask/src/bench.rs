//! The benchmark, built as the user and run as root.

use std::{env, fs};

use anyhow::Result;
use bootlace_lab::artifacts::{self, PREBUILT, Product};
use bootlace_lab::bench::{self, Options};
use bootlace_lab::tools::{self, Task};

use crate::{chores, root};

pub fn run(options: &Options) -> Result<()> {
    if env::var_os(PREBUILT).is_none() {
        chores::setup(&[Task::Lab], tools::KUBERNETES)?;
        artifacts::helper()?;
        Product::build(&options.profile)?;
        // Made by the user, so that the user can remove what root writes there.
        fs::create_dir_all(&options.out)?;
        return root::again(&[(PREBUILT, &options.profile)]);
    }
    print!("{}", bench::run(options)?.table());
    eprintln!("The table, its JSON and its chart are in {}", options.out.display());
    Ok(())
}
