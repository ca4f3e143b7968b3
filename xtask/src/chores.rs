//! Set-up, the image, the release, the tests and the linters.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bootlace_lab::artifacts::{self, IMAGE, PREBUILT, Product, cargo};
use bootlace_lab::dist::{self, Dist, ImageName};
use bootlace_lab::guest::{Kernel, Series};
use bootlace_lab::tools::{self, Missing, Task};
use bootlace_lab::{Run, product, released};
use clap::ValueEnum;

use crate::{guest, linters, reference, root};

const THREADS: &str = "RUST_TEST_THREADS";
/// Selects the end-to-end tests that `test` leaves out.
const IGNORED: [&str; 5] = ["--workspace", "--test", "e2e", "--", "--ignored"];
const CLIPPY: [&str; 6] = ["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"];

pub fn setup(tasks: &[Task], kubernetes: &str) -> Result<()> {
    let missing = Missing::for_tasks(tasks);
    let packages = missing.packages();
    let lacks_kubernetes =
        tasks.iter().any(|task| task.needs_kubernetes()) && !tools::has_kubernetes(kubernetes);
    let modules =
        Vec::from_iter(tasks.iter().flat_map(|task| task.go_modules()).filter(|it| !it.dir().exists()));
    if packages.is_empty() && modules.is_empty() && !lacks_kubernetes {
        return Ok(());
    }
    if !root::is_root() {
        let release = format!("Kubernetes {kubernetes}, Helm");
        let others = [(lacks_kubernetes, release.as_str()), (!modules.is_empty(), "tools written in Go")];
        let others = others.into_iter().filter_map(|(is_missing, name)| is_missing.then_some(name));
        let names = Vec::from_iter(packages.into_iter().chain(others));
        eprintln!("Missing: {}. Fetching them needs sudo.", names.join(", "));
        let tasks =
            tasks.iter().filter_map(Task::to_possible_value).map(|task| format!("--for={}", task.get_name()));
        return root::myself()?.args(["setup", "--kubernetes", kubernetes]).args(tasks).show();
    }
    if !packages.is_empty() {
        missing.fetch()?;
    }
    modules.iter().try_for_each(|module| module.build())?;
    if lacks_kubernetes { tools::install_kubernetes(kubernetes) } else { Ok(()) }
}

pub fn image(profile: &str, push: Option<&ImageName>) -> Result<()> {
    let archive = artifacts::target_dir().join("bootlace-image.tar");
    let size = fs::copy(Product::build(profile)?.image, &archive)?;
    println!("{} holds {IMAGE} ({} MiB)", archive.display(), size >> 20);
    if let Some(name) = push {
        dist::push(&archive, name)?;
        println!("Pushed it as {name}");
    }
    Ok(())
}

pub fn dist(profile: &str, image: &ImageName) -> Result<()> {
    let dist = Dist::write(&Product::build(profile)?, image, &artifacts::target_dir().join("dist"))?;
    dist.files().iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

pub fn test(args: &[String]) -> Result<()> {
    setup(if args.is_empty() { &[Task::Test, Task::Guest] } else { &[Task::Test] }, tools::KUBERNETES)?;
    setup(&[Task::Test], tools::OLDEST_KUBERNETES)?;
    let has = |flags: &[&str]| args.iter().any(|arg| flags.contains(&arg.split('=').next().unwrap_or(arg)));
    let selected = || -> Result<Command> {
        let mut test = cargo_test()?;
        test.args((!has(&["-p", "--package", "--workspace"])).then_some("--workspace")).args(args);
        Ok(test)
    };
    if args.is_empty() {
        Product::layout_drill()?;
        let outcome = selected()?.show();
        return outcome.and(guest::test_essentials()).and(reference::ensure_current(&Product::current()?));
    }
    // The second image takes a build of its own, and only one test runs it.
    let mut list = selected()?;
    list.args((!has(&["--"])).then_some("--")).arg("--list").stderr(Stdio::inherit());
    if list.read()?.contains("availability::") {
        Product::layout_drill()?;
    }
    selected()?.show()
}

pub fn variants() -> Result<()> {
    setup(&[Task::Test], tools::KUBERNETES)?;
    cargo_test()?.args(IGNORED).args(["--skip=soak::", "--skip=upgrade::", "--skip=hosts::"]).show()
}

pub fn hosts(filter: Option<&str>) -> Result<()> {
    setup(&[Task::Test, Task::Guest, Task::Hosts], tools::KUBERNETES)?;
    Kernel::fetch(Series::Oldest)?;
    Kernel::fetch(Series::Newest)?;
    let mut tests = cargo_test()?;
    // These clusters run more programs than the others.
    tests.env(THREADS, "2").args(IGNORED).arg(format!("hosts::{}", filter.unwrap_or_default())).show()?;
    if filter.is_some() {
        return Ok(());
    }
    guest::test(Series::Newest, None)?;
    // Last, since the programs are then built again.
    cargo_test()?.args(["--workspace", "--test", "kernel"]).env("CLANG", tools::find("clang-22")?).show()
}

pub fn conformance() -> Result<()> {
    setup(&[Task::Lab], tools::KUBERNETES)?;
    cargo_test()?
        .args(IGNORED)
        .args([
            "--nocapture",
            "--exact",
            "conformance::the_network_policy_api_suite_passes_with_all_features",
        ])
        .show()
}

pub fn upgrade(filter: &str) -> Result<()> {
    setup(&[Task::Lab], tools::KUBERNETES)?;
    released::build()?;
    cargo_test()?.args(IGNORED).args(["--nocapture", &format!("upgrade::{filter}")]).show()
}

pub fn soak(minutes: u32, seed: u64) -> Result<()> {
    setup(&[Task::Lab], tools::KUBERNETES)?;
    cargo_test()?
        .args(IGNORED)
        .args(["--nocapture", "soak::"])
        // After several outages of its API server, a kubelet waits over a minute before it watches again.
        .env("BOOTLACE_LAB_PATIENCE", "240")
        .envs([("BOOTLACE_SOAK_MINUTES", minutes.to_string()), ("BOOTLACE_SEED", seed.to_string())])
        .show()
}

/// Builds what the labs run, so that no test has to.
fn cargo_test() -> Result<Command> {
    artifacts::helper()?;
    Product::current()?;
    let mut test = cargo();
    let runner = if root::is_root() {
        root::with_tools()
    } else {
        eprintln!("The tests make namespaces and load eBPF programs, so they run under sudo.");
        root::sudo()
    };
    test.args(["--config", &format!("target.'cfg(all())'.runner={}", serde_json::json!(runner))]);
    let cores = std::thread::available_parallelism()?.get();
    // The longest tests mostly wait, so one more than there are cores keeps those busy.
    if std::env::var_os(THREADS).is_none() {
        test.env(THREADS, (cores + 1).to_string());
    }
    // Dozens of Go programs share the cores, and each would spin on all of them.
    test.env("GOMAXPROCS", cores.div_ceil(2).to_string());
    test.args(["test", "--no-fail-fast"]).env(PREBUILT, "dev");
    Ok(test)
}

pub fn guest(series: Series, filter: Option<&str>) -> Result<()> {
    setup(&[Task::Guest], tools::KUBERNETES)?;
    guest::test(series, filter)
}

/// The tests often wait, so clippy runs beside them at the lowest priority.
pub fn ci() -> Result<()> {
    quick_linters()?;
    let mut clippy = cargo();
    // In the tests' target directory it would hold the lock that their builds need.
    clippy.env("CARGO_TARGET_DIR", artifacts::target_dir().join("clippy")).env("CARGO_TERM_QUIET", "true");
    let mut clippy = niced(clippy.args(CLIPPY)).spawn()?;
    let tested = test(&[]);
    ensure!(clippy.wait()?.success(), "clippy failed; `cargo xtask lint` repeats its complaints");
    tested
}

fn niced(command: &Command) -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", "19"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => nice.env(name, value),
            None => nice.env_remove(name),
        };
    }
    nice.current_dir(artifacts::workspace());
    nice
}

pub fn lint() -> Result<()> {
    quick_linters()?;
    cargo().args(CLIPPY).show()
}

/// All but clippy.
fn quick_linters() -> Result<()> {
    setup(&[Task::Lint], tools::KUBERNETES)?;
    cargo().args(["fmt", "--all", "--check"]).show()?;

    let mut clang_format = Command::new(format!("clang-format{}", tools::clang_suffix()));
    clang_format.args(["--dry-run", "--Werror"]);
    let mut dirs = vec![artifacts::workspace().join("crates/datapath/bpf")];
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if path.is_dir() {
                dirs.push(path);
            } else if path.extension().is_some_and(|extension| extension == "c" || extension == "h") {
                clang_format.arg(path);
            }
        }
    }
    clang_format.show()?;

    Command::new(tools::kubernetes(tools::KUBERNETES, "helm")?)
        .args(["lint", "--strict"])
        .arg(product::chart())
        .show()?;
    lint_page()?;
    linters::command("actionlint")?.arg(".github/workflows/release.yml").show()?;
    linters::command("cargo-deny")?
        .args(["--locked", "--workspace", "check", "--hide-inclusion-graph", "bans", "licenses"])
        .show()
}

/// Biome and `tsc`.
fn lint_page() -> Result<()> {
    let web = artifacts::workspace().join("crates/ui/web");
    let npm = |args: &[&str]| Command::new("npm").args(args).current_dir(&web).show();
    npm(&["ci", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"])?;
    npm(&["run", "--silent", "lint"])
}
