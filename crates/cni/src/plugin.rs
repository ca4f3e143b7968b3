//! One run of the plugin: the environment and standard input in, a result or an error out.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::client::{AskError, ask, ask_about};
use crate::loopback;
use crate::protocol::{Attachment, Connected, MAX_REQUEST, NewPod, Request};
use crate::spec::{Code, Config, Error, NEWEST, VERSIONS};

/// How long ADD waits for an agent that is restarting.
const RETRY_FOR: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Whether a container runtime started this process.
pub fn is_invoked() -> bool {
    std::env::var_os("CNI_COMMAND").is_some()
}

pub fn run() -> ExitCode {
    let mut version = NEWEST.to_owned();
    let outcome = variable("CNI_COMMAND").and_then(|command| {
        if command == "VERSION" {
            return Ok(Some(json!({"cniVersion": NEWEST, "supportedVersions": VERSIONS})));
        }
        let config = Config::parse(&read_input()?)?;
        version.clone_from(&config.cni_version);
        dispatch(&command, &config)
    });
    let (output, code) = match outcome {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => (Some(error.to_json(&version)), ExitCode::FAILURE),
    };
    match output.map(|document| writeln!(std::io::stdout(), "{document}")) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => code,
    }
}

fn dispatch(command: &str, config: &Config) -> Result<Option<Value>, Error> {
    match command {
        "ADD" | "DEL" => {}
        "CHECK" => config.require("0.4.0", command)?,
        "GC" | "STATUS" => config.require("1.1.0", command)?,
        other => {
            let message = format!("CNI_COMMAND is {other:?}; use ADD, DEL, CHECK, STATUS, GC or VERSION");
            return Err(Error::new(Code::InvalidEnvironment, message));
        }
    }
    match (config.plugin.as_str(), command) {
        ("loopback", "ADD") => {
            open_netns().and_then(|(path, netns)| loopback::add(config, &path, &netns)).map(Some)
        }
        ("loopback", "CHECK") => loopback::check(&open_netns()?.1).map(|()| None),
        ("loopback", _) => Ok(None),
        (_, "ADD") => add(config).map(Some),
        (_, "DEL") => del().map(|()| None),
        (_, "CHECK") => check(config).map(|()| None),
        (_, "GC") => collect_garbage(config).map(|()| None),
        _ => ask(&Request::Ready)
            .map(|()| None)
            .map_err(|error| Error::new(Code::NotAvailable, error.to_string())),
    }
}

fn add(config: &Config) -> Result<Value, Error> {
    let attachment = attachment()?;
    let (path, netns) = open_netns()?;
    let arguments = std::env::var("CNI_ARGS").unwrap_or_default();
    let request = Request::Add(NewPod {
        attachment: attachment.clone(),
        namespace: argument(&arguments, "K8S_POD_NAMESPACE").into(),
        name: argument(&arguments, "K8S_POD_NAME").into(),
        uid: Some(argument(&arguments, "K8S_POD_UID")).filter(|uid| !uid.is_empty()).map(String::from),
        host_ports: config.host_ports()?,
        bandwidth: config.bandwidth(),
    });
    let deadline = Instant::now() + RETRY_FOR;
    loop {
        match ask_about(&request, Some(netns.as_fd())).map_err(Error::from) {
            Err(error) if error.code == Code::TryAgainLater && Instant::now() < deadline => {
                std::thread::sleep(RETRY_PAUSE);
            }
            outcome => return outcome.map(|pod| config.result(&attachment.ifname, &path, &pod)),
        }
    }
}

fn del() -> Result<(), Error> {
    match ask(&Request::Del(attachment()?)).map_err(Error::from) {
        // Safe without the agent: the veth is deleted with its namespace, and the agent then frees the addresses.
        Err(error) if error.code == Code::TryAgainLater => Ok(()),
        outcome => outcome,
    }
}

fn check(config: &Config) -> Result<(), Error> {
    let (_, netns) = open_netns()?;
    let pod: Connected = ask_about(&Request::Check(attachment()?), Some(netns.as_fd()))?;
    let recorded = config.previous_addresses();
    match pod.addresses.iter().find(|assigned| !recorded.contains(&assigned.address)) {
        Some(missing) if config.prev_result.is_some() => {
            let message =
                format!("the pod has {}, which prevResult does not list; recreate it", missing.address);
            Err(Error::new(Code::Failed, message))
        }
        _ => Ok(()),
    }
}

fn collect_garbage(config: &Config) -> Result<(), Error> {
    // Reading a missing list as an empty one would disconnect every pod.
    let missing = || Error::new(Code::InvalidConfig, "GC needs the list cni.dev/valid-attachments");
    Ok(ask(&Request::Gc { keep: config.valid_attachments.clone().ok_or_else(missing)? })?)
}

impl From<AskError> for Error {
    fn from(error: AskError) -> Self {
        let code = match &error {
            AskError::Absent(_) => Code::TryAgainLater,
            AskError::Refused(refusal) if refusal.transient => Code::TryAgainLater,
            _ => Code::Failed,
        };
        Self::new(code, error.to_string())
    }
}

fn read_input() -> Result<Vec<u8>, Error> {
    let mut input = Vec::new();
    std::io::stdin()
        .take(MAX_REQUEST as u64 + 1)
        .read_to_end(&mut input)
        .map_err(|error| Error::new(Code::Io, format!("standard input cannot be read: {error}")))?;
    if input.len() > MAX_REQUEST {
        return Err(Error::new(Code::InvalidConfig, "the network config is over the limit of 1 MiB"));
    }
    Ok(input)
}

fn variable(name: &str) -> Result<String, Error> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Error::new(Code::InvalidEnvironment, format!("{name} is not set")))
}

fn attachment() -> Result<Attachment, Error> {
    let attachment =
        Attachment { container_id: variable("CNI_CONTAINERID")?, ifname: variable("CNI_IFNAME")? };
    let name = &attachment.ifname;
    if name.len() > 15 || name.contains(|c: char| c == '/' || c == ':' || !c.is_ascii_graphic()) {
        let message = format!("CNI_IFNAME is {name:?}; use at most 15 characters, without spaces, / or :");
        return Err(Error::new(Code::InvalidEnvironment, message));
    }
    Ok(attachment)
}

fn open_netns() -> Result<(String, File), Error> {
    let path = variable("CNI_NETNS")?;
    match File::open(&path) {
        Ok(file) => Ok((path, file)),
        Err(error) => Err(Error::new(Code::InvalidEnvironment, format!("CNI_NETNS {path:?}: {error}"))),
    }
}

/// Looks a key up in `CNI_ARGS`, which reads `A=1;B=2`.
fn argument<'a>(arguments: &'a str, key: &str) -> &'a str {
    arguments.split(';').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default()
}

#[test]
fn an_argument_is_not_confused_with_a_longer_one() {
    assert_eq!(argument("K8S_POD_NAMESPACE=shop;K8S_POD_NAME=cart", "K8S_POD_NAME"), "cart");
}
