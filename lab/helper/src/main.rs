//! One small static binary, so that it also runs in a pod. Only the lab calls it.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail};
use bootlace_lab_helper::{agnhost, balancer, init, janitor, load, runtime, seal, server};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args[..] {
        _ if std::env::args().next().is_some_and(|program| program == "/agnhost") => agnhost::run(&args),
        // As the shell of that image.
        ["-c", line] if line.starts_with("/agnhost ") => {
            agnhost::run(&Vec::from_iter(line.split(' ').skip(1)))
        }
        ["boot", machine] => init::boot(Path::new(machine)),
        ["init", machine] => init::run(Path::new(machine)),
        ["enter", machine, pid, ref command @ ..] => init::enter(Path::new(machine), pid, command),
        ["janitor", lab] => janitor::run(Path::new(lab)),
        ["serve", name, ref ports @ ..] => server::run(name, &parse_all(ports)?),
        ["balance", port, ref servers @ ..] => balancer::run(port.parse()?, &parse_all(servers)?),
        ["seal"] => seal::run(),
        ["load"] => load::run(),
        ["time-adds", plugin, config, count] => {
            runtime::time_adds(Path::new(plugin), Path::new(config), count.parse()?)
        }
        _ => bail!("usage: lab-helper serve NAME PORT... | balance PORT ADDRESS:PORT..."),
    }
}

fn parse_all<T: FromStr>(words: &[&str]) -> Result<Vec<T>, T::Err> {
    words.iter().map(|word| word.parse()).collect()
}
