//! A lab that stays up between commands.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use bootlace_lab::artifacts::{self, PREBUILT, Product};
use bootlace_lab::tools::{self, Task};
use bootlace_lab::{Lab, Run, Spec};
use clap::Subcommand;

use crate::{chores, root};

#[derive(clap::Args)]
pub struct Args {
    /// Which lab. Several can be up at once.
    #[arg(long, env = "BOOTLACE_LAB", default_value = "demo")]
    name: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Boots a cluster, by default with no CNI and no kube-proxy.
    Up(Spec),
    /// Builds and loads the image, installs or upgrades the chart, and replaces any running agents.
    Install {
        /// The Cargo profile.
        #[arg(long, default_value = "dev")]
        profile: String,
        /// Passed to Helm, such as `--set routingMode=native`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Imports an image archive on every node.
    Load { archive: PathBuf },
    /// Runs kubectl against the lab.
    Kubectl(Passed),
    /// Runs Helm against the lab.
    Helm(Passed),
    /// Runs the `bootlace` that was last installed against the lab.
    Bootlace(Passed),
    /// Runs a command, or a shell, on n1, n2, ..., outside, internet, control or switch.
    On {
        machine: String,
        #[command(flatten)]
        command: Passed,
    },
    /// Starts a pod that has busybox, and answers TCP and UDP on port 8080 with its name and the client's address.
    Pod {
        /// Also the value of its label `app`.
        name: String,
        /// The node's number.
        node: u8,
    },
    /// Prints the log of a node's agent, even with the API server down.
    Logs { node: u8 },
    /// Joins one more worker.
    AddNode,
    /// Cuts a node's power.
    PowerOff { node: u8 },
    /// Boots a node that is off.
    PowerOn { node: u8 },
    /// Cuts a node's power and boots it again.
    Reboot { node: u8 },
    /// Removes the lab.
    Down,
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if env::var_os(PREBUILT).is_none() {
            let profile = self.action.prepare()?;
            return root::again(&[(PREBUILT, &profile), ("BOOTLACE_LAB", &self.name)]);
        }
        let lab = || Lab::attach(&self.name);
        match self.action {
            Action::Up(spec) => Lab::boot_as(&self.name, spec)?.detach(),
            Action::Install { args, .. } => install(&lab()?, &args),
            Action::Load { archive } => lab()?.load_image(&archive),
            Action::Kubectl(passed) => passed.exec(lab()?.kubectl()?),
            Action::Helm(passed) => passed.exec(lab()?.helm()?),
            Action::Bootlace(passed) => passed.exec(lab()?.bootlace()?),
            Action::On { machine, command } => {
                let lab = lab()?;
                let found = lab.machines().into_iter().find(|one| one.name == machine);
                let machine = found.with_context(|| format!("the lab has no machine called {machine}"))?;
                let program = if command.args.is_empty() { "bash" } else { "env" };
                command.exec(machine.command(program)?)
            }
            Action::Pod { name, node } => {
                let lab = lab()?;
                println!("{:?}", lab.start_pod(&bootlace_lab::Pod::manifest(&name, &name, node))?.ips);
                Ok(())
            }
            Action::Logs { node } => {
                print!("{}", lab()?.node(node).agent_log());
                Ok(())
            }
            Action::AddNode => lab()?.add_node().map(|node| println!("{}", node.name)),
            Action::PowerOff { node } => lab()?.node(node).power_off(),
            Action::PowerOn { node } => {
                lab()?.nodes().iter().find(|one| one.number == node).context("no such node")?.power_on()
            }
            Action::Reboot { node } => lab()?.node(node).reboot(),
            Action::Down => Lab::remove(&self.name)?
                .then_some(())
                .with_context(|| format!("no lab called {} is up", self.name)),
        }
    }
}

impl Action {
    /// Does what comes before sudo, and returns the profile of the product to use.
    fn prepare(&self) -> Result<String> {
        let last_profile = artifacts::target_dir().join("lab/installed-profile");
        match self {
            Self::Up(spec) => {
                chores::setup(&[Task::Lab], &spec.kubernetes)?;
                artifacts::helper()?;
            }
            Self::Install { profile, .. } => {
                Product::build(profile)?;
                std::fs::write(&last_profile, profile)?;
            }
            _ => {}
        }
        Ok(std::fs::read_to_string(last_profile).unwrap_or("dev".into()))
    }
}

impl Passed {
    fn exec(self, mut command: Command) -> Result<()> {
        Err(command.args(self.args).exec().into())
    }
}

pub fn demo() -> Result<()> {
    if env::var_os(PREBUILT).is_none() {
        chores::setup(&[Task::Demo], tools::KUBERNETES)?;
        eprintln!("Building Bootlace and its image");
        artifacts::helper()?;
        let profile = Action::Install { profile: "dev".into(), args: Vec::new() }.prepare()?;
        return root::again(&[(PREBUILT, &profile)]);
    }

    if Lab::remove("demo")? {
        println!("Removed the last demo's cluster");
    }
    println!("Booting three Kubernetes nodes in namespaces, with no CNI and no kube-proxy");
    let lab = Lab::boot_as("demo", Spec::default())?;
    let show = |title: &str, mut command: Command| {
        println!("\n$ {title}");
        command.args(title.split(' ').skip(1)).show()
    };
    show("kubectl get nodes", lab.kubectl()?)?;
    println!("\n$ helm install bootlace charts/bootlace --namespace kube-system");
    lab.install(&serde_json::json!({}))?;
    show("bootlace status --wait", lab.bootlace()?).with_context(|| lab.agent_log_tails())?;
    show("kubectl get nodes", lab.kubectl()?)?;
    show("bootlace connectivity", lab.bootlace()?).with_context(|| lab.agent_log_tails())?;
    lab.detach()?;
    println!(
        "
The cluster stays up:
  cargo xtask lab kubectl get pods -A    use kubectl
  cargo xtask lab bootlace status        use bootlace
  cargo xtask lab on n2                  get a shell on a node
  cargo xtask lab down                   remove it"
    );
    Ok(())
}

fn install(lab: &Lab, helm_args: &[String]) -> Result<()> {
    lab.load_image(&Product::current()?.image)?;
    let upgrading = lab.api()?.get(bootlace_lab::product::DAEMON_SET).is_ok();
    lab.helm_upgrade()?.args(helm_args).show()?;
    if upgrading { lab.restart_agents() } else { Ok(()) }
}
