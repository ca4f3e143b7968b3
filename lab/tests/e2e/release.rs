//! A release's files, and the platform pages that use them. `cold_boot` installs from the same files.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bootlace_lab::artifacts::{self, Product};
use bootlace_lab::dist::{self, Dist};
use bootlace_lab::{Run, tools, wait_for};
use serde_json::{Value, json};

/// Not the chart's default, so an install works only if every file has this name. The tag looks like a number.
const IMAGE: &str = "registry.invalid/network/bootlace:1.10";

fn dir() -> PathBuf {
    artifacts::target_dir().join("lab/dist")
}

/// Made and unpacked on first use.
pub fn dist() -> Result<&'static Dist> {
    static MADE: OnceLock<Result<Dist>> = OnceLock::new();
    let make = || {
        let dist = Dist::write(&Product::current()?, &IMAGE.parse()?, &dir())?;
        let mut tar = Command::new("tar");
        tar.current_dir(dir()).args([
            "--extract",
            "--one-top-level=unpacked",
            "--strip-components=1",
            "--file",
        ]);
        tar.arg(&dist.tarball).read().map(|_| dist)
    };
    MADE.get_or_init(make).as_ref().map_err(|error| anyhow!("{error:#}"))
}

/// The tarball's contents.
pub fn unpacked() -> Result<PathBuf> {
    dist().map(|_| dir().join("unpacked"))
}

/// The chart in the HelmChart, as a file.
pub fn embedded_chart(dist: &Dist) -> Result<PathBuf> {
    let (manifest, file) = (fs::read_to_string(&dist.helm_chart)?, dir().join("embedded.tgz"));
    let content = manifest.lines().find_map(|line| line.strip_prefix("  chartContent: "));
    fs::write(&file, BASE64_STANDARD.decode(content.context("the HelmChart has no chart")?)?)?;
    Ok(file)
}

#[test]
fn the_tarball_has_completions_and_man_pages_and_the_checksums_hold() -> Result<()> {
    let (dist, unpacked) = (dist()?, unpacked()?);
    let complete = "source completions/bootlace.bash; COMP_WORDS=(bootlace doc) COMP_CWORD=1; \
                    _bootlace bootlace doc bootlace; echo $COMPREPLY";
    assert_eq!(Command::new("bash").current_dir(&unpacked).args(["-c", complete]).read()?, "doctor\n");
    assert!(fs::read_to_string(unpacked.join("man/bootlace.1"))?.contains(r"bootlace\-status(1)"));
    assert!(fs::read_to_string(unpacked.join("man/bootlace-status.1"))?.contains(r"\-\-wait"));
    let checked = Command::new("sha256sum").current_dir(dir()).arg("--check").arg(&dist.checksums).read()?;
    assert_eq!(checked.lines().count(), dist.files().len() - 1);
    Ok(())
}

/// A static program crashes in the modules of another glibc. This one is merely missing.
#[test]
fn the_command_line_finds_hosts_without_the_machines_modules() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": "http://api.invalid:6443"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    fs::write(scratch.path().join("kubeconfig"), kubeconfig.to_string())?;
    fs::write(scratch.path().join("nsswitch.conf"), "hosts: foreign\n")?;
    fs::write(scratch.path().join("hosts"), "127.0.0.1 api.invalid\n")?;
    let script = "ip link set lo up; mount --bind nsswitch.conf /etc/nsswitch.conf; mount --bind hosts /etc/hosts; \
                  \"$0\" status --kubeconfig kubeconfig";
    let mut status = Command::new("unshare");
    status
        .current_dir(&scratch)
        .args(["--mount", "--net", "sh", "-ec", script])
        .arg(unpacked()?.join("bootlace"));
    let text = status.outcome()?.text();
    ensure!(text.contains("Connection refused"), "{text}");
    Ok(())
}

/// Kubespray and ansible-role-rke2 pass them through Jinja.
#[test]
fn the_manifests_hold_no_template_marks() -> Result<()> {
    for file in [&dist()?.manifest, &dist()?.helm_chart] {
        let text = fs::read_to_string(file)?;
        assert!(["{{", "{%", "{#"].iter().all(|mark| !text.contains(mark)), "{text}");
    }
    Ok(())
}

#[test]
fn every_platforms_example_passes_check() -> Result<()> {
    let pages =
        fs::read_dir(artifacts::workspace().join("docs/platforms"))?.collect::<Result<Vec<_>, _>>()?;
    assert_eq!(pages.len(), 8);
    for page in &pages {
        let (project, name) = (tempfile::tempdir()?, page.file_name().display().to_string());
        write_example(&fs::read_to_string(page.path())?, project.path()).context(name.clone())?;
        let check = |arguments: [&str; 2]| -> Result<String> {
            let mut check = Command::new(unpacked()?.join("bootlace"));
            Ok(check.current_dir(&project).arg("check").args(arguments).outcome()?.text())
        };
        let report: Value = serde_json::from_str(&check(["--format", "json"])?).context(name.clone())?;
        assert_eq!(report["findings"], json!([]), "{name}\n{}", check(["--format", "text"])?);
        let boot = check(["--graph", "mermaid"])?;
        assert!(boot.contains("Bootlace"), "{name} does not install Bootlace:\n{boot}");
    }
    Ok(())
}

/// Writes each block that follows a line which ends in "`PATH`:", and each manifest that the page puts somewhere.
fn write_example(page: &str, root: &Path) -> Result<()> {
    let write = |path: &str, content: &[u8]| {
        let file = root.join(path.trim_start_matches('/'));
        fs::create_dir_all(file.parent().context("no folder")?)?;
        anyhow::Ok(fs::write(file, content)?)
    };
    let parts: Vec<&str> = page.split("```").collect();
    for [prose, block] in parts.as_chunks().0 {
        let (_language, text) = block.split_once('\n').context("an empty block")?;
        if let Some((_, path)) = prose.trim_end().strip_suffix("`:").and_then(|start| start.rsplit_once('`'))
        {
            write(path, text.as_bytes())?;
        }
        for line in text.lines() {
            let words: Vec<&str> = line.split_whitespace().skip_while(|word| *word == "sudo").collect();
            match words[..] {
                ["cp" | "install", .., from, to] | ["kubectl", "apply", "-f", from @ to]
                    if from.ends_with(".yaml") =>
                {
                    dist()?;
                    let name = Path::new(from).file_name().context("no file")?;
                    write(
                        to,
                        &fs::read(dir().join(name)).with_context(|| format!("a release has no {from}"))?,
                    )?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

#[test]
fn a_pushed_image_is_in_the_registry() -> Result<()> {
    let (dist, scratch) = (dist()?, tempfile::tempdir()?);
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let name = format!("{address}/network/bootlace:tested");
    let storage = json!({"filesystem": {"rootdirectory": scratch.path().join("store")}});
    let config = scratch.path().join("config.yml");
    fs::write(&config, json!({"version": "0.1", "http": {"addr": address}, "storage": storage}).to_string())?;
    let mut serve = Command::new(tools::find("docker-registry")?);
    let _registry =
        Server(serve.arg("serve").arg(config).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
    wait_for("the registry", || Ok(TcpStream::connect(address)?))?;
    dist::push(&dist.image, &name.parse()?)?;

    // The config names the layer by the digest of its contents, and the registry has checked each blob's.
    let config_of = |image: String| {
        Command::new(tools::find("skopeo")?)
            .args(["inspect", "--tls-verify=false", "--config", "--raw", &image])
            .read()
    };
    let pulled = config_of(format!("docker://{name}"))?;
    ensure!(
        pulled.contains("diff_ids") && pulled == config_of(format!("oci-archive:{}", dist.image.display()))?,
        "{pulled}"
    );
    Ok(())
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
