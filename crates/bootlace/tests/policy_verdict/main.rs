//! `bootlace policy verdict --files`. The end-to-end tests ask a live cluster.

mod kinds;
mod paths;
mod reading;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const POLICIES: &str = include_str!("shop/policies.yaml");
const WORKLOADS: &str = include_str!("shop/workloads.yaml");

/// The exit code and all output.
type Outcome = (i32, String);

fn verdict_in(dir: &Path, arguments: &str) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bootlace"));
    command.current_dir(dir).args(["policy", "verdict", "--files", "."]).args(arguments.split(' '));
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    dir
}

fn verdict_on(files: &[(&str, &str)], arguments: &str) -> Outcome {
    verdict_in(folder(files).path(), arguments)
}

/// For the shop's workloads under these policies.
fn verdict(policies: &str, arguments: &str) -> Outcome {
    verdict_on(&[("workloads.yaml", WORKLOADS), ("policies.yml", policies)], arguments)
}

#[track_caller]
fn expect((exit, output): Outcome, code: i32, words: &str) {
    assert!(exit == code && output.contains(words), "expected {code} and {words:?}, got {exit}:\n{output}");
}

#[test]
fn the_deciding_rule_is_named() {
    for (arguments, code, words) in [
        ("--from shop/cart --to shop/db --port 5432/TCP", 0, "ingress: allowed: by shop/db ingress[1]"),
        ("--from shop/cart --to shop/db --port 5432/udp", 1, "the server is isolated by shop/db"),
        ("--from monitoring/probe --to shop/db --port 9187", 0, "by shop/db ingress[0]"),
        ("--from monitoring/probe --to shop/db --port 5432", 1, "denied: CronJob monitoring/probe to"),
        ("--from shop/db --to shop/db --port 5432", 1, "ingress: denied"),
        ("--from shop/db --to 198.51.100.1 --port 443", 0, "egress:  allowed: by shop/db egress[0]"),
        ("--from shop/db --to 10.1.1.1 --port 443", 1, "the client is isolated by shop/db"),
        ("--from shop/db --to 2001:db8::1 --port 443", 1, "egress:  denied"),
        (
            "--from shop/db --to shop/cart --port 80",
            1,
            "shop/db egress[0] would allow it from within an ipBlock",
        ),
        ("--from shop/carts --to shop/db --port 80", 2, "there is no pod or workload shop/carts"),
        ("--from cart --to shop/db --port 80", 2, "write NAMESPACE/NAME"),
        ("--from 10.0.0.0/8 --to shop/db --port 80", 2, "not a range"),
        ("--from shop/cart --to shop/db --port 80/ICMP", 2, "/TCP, /UDP or /SCTP"),
        ("--from 10.0.0.1 --to 10.0.0.2 --port 80", 2, "policies apply to nothing else"),
    ] {
        let (exit, output) = verdict(POLICIES, arguments);
        assert!(exit == code && output.contains(words), "{arguments}: exit {exit}\n{output}");
    }
}

#[test]
fn json_gives_both_sides() {
    let (_, output) = verdict(POLICIES, "--from shop/cart --to shop/db --port 5432 --format json");
    let answer: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((&answer["allowed"], &answer["egress"]["isolatedBy"]), (&json!(true), &json!([])));
    let rule = json!({"policy": "shop/db", "kind": "NetworkPolicy", "tier": "NetworkPolicy", "list": "ingress", "rule": 1});
    assert_eq!(answer["ingress"]["allowedBy"], json!([rule]));
}

#[test]
fn a_policy_that_the_api_server_would_refuse_gives_no_verdict() {
    for (right, wrong, words) in [
        ("    - from:\n        - podS", "    - form:\n        - podS", "no field .spec.ingress[1].form"),
        ("0.0.0.0/0", "0.0.0.0", "policies.yml:1: ipBlock holds \"0.0.0.0\""),
        ("{app: db}", "{app: db", "policies.yml:"),
        ("{app: db}", "{{- include \"labels\" . }}\n  x: }", "render it first"),
        (
            "spec:",
            "spec: {}\n---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: db, namespace: shop}\nspec:",
            "is both at",
        ),
    ] {
        let (exit, output) =
            verdict(&POLICIES.replace(right, wrong), "--from shop/cart --to shop/db --port 1");
        assert!(exit == 2 && output.contains(words), "{wrong}: exit {exit}\n{output}");
    }
}

#[test]
fn a_manifest_without_a_namespace_takes_that_of_the_flag() {
    let policies = POLICIES.replace(", namespace: shop", "");
    let question = "--from shop/cart --to shop/db --port 1";
    assert_eq!([question.into(), format!("{question} -n shop")].map(|it| verdict(&policies, &it).0), [0, 1]);
}
