//! A release's files, and pushing its image.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::artifacts::{self, Product};
use crate::image::{architecture, sha256};
use crate::{Run, product, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What the flat manifest is rendered for: the first release with the admission policy's API.
const FLAT_KUBERNETES: &str = "1.30.0";

/// An image's full name. It always has a registry, since runtimes differ on what to assume.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageName {
    repository: String,
    tag: String,
}

impl FromStr for ImageName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let made_of = |part: &str, allowed: fn(char) -> bool, punctuation: &str| {
            part.starts_with(allowed) && part.chars().all(|c| allowed(c) || punctuation.contains(c))
        };
        let is_lower = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_registry = |host: &str| {
            made_of(host, is_lower, ".-:")
                && !host.ends_with(':')
                && (host.contains(['.', ':']) || host == "localhost")
        };
        let (registry, rest) = text
            .split_once('/')
            .filter(|(registry, _)| is_registry(registry))
            .context("start with the registry, as in registry.example.com/bootlace")?;
        ensure!(!rest.contains('@'), "give a tag, not a digest");
        let (path, tag) = rest.split_once(':').unwrap_or((rest, VERSION));
        ensure!(
            path.split('/').all(|part| made_of(part, is_lower, "._-")),
            "a repository has only small letters, digits and . _ - /"
        );
        ensure!(
            tag.len() <= 128 && made_of(tag, |c| c.is_ascii_alphanumeric(), "._-"),
            "a tag has up to 128 letters, digits and . _ -"
        );
        Ok(Self { repository: format!("{registry}/{path}"), tag: tag.into() })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.repository, self.tag)
    }
}

/// Logs in as `skopeo login` or `docker login` has. Only a registry on loopback may do without verified TLS.
pub fn push(archive: &Path, name: &ImageName) -> Result<()> {
    let skopeo =
        tools::find("skopeo").ok().context("pushing needs skopeo: run `cargo xtask setup --for image`")?;
    let is_local = matches!(name.repository.split([':', '/']).next(), Some("localhost" | "127.0.0.1"));
    let mut copy = Command::new(skopeo);
    // The policy says which signatures a source must have, and the source is our own archive.
    copy.args(["--insecure-policy", "copy", "--quiet", &format!("--dest-tls-verify={}", !is_local)]);
    copy.arg(format!("oci-archive:{}", archive.display())).arg(format!("docker://{name}")).read().map(drop)
}

pub struct Dist {
    /// The static binary, its completions and its man pages.
    pub tarball: PathBuf,
    pub image: PathBuf,
    pub chart: PathBuf,
    /// For `kubectl apply`.
    pub manifest: PathBuf,
    /// For the manifests folder of RKE2 and k3s.
    pub helm_chart: PathBuf,
    pub checksums: PathBuf,
}

impl Dist {
    /// Replaces `dir` and all that is in it.
    pub fn write(product: &Product, image: &ImageName, dir: &Path) -> Result<Self> {
        let helm = tools::kubernetes(tools::KUBERNETES, "helm")?;
        let _ = fs::remove_dir_all(dir);
        let scratch = dir.join("scratch");
        fs::create_dir_all(&scratch)?;
        let folder = format!("bootlace-{VERSION}-linux-{}", architecture());
        let dist = Self {
            tarball: dir.join(format!("{folder}.tar.gz")),
            image: dir.join(format!("bootlace-image-{}.tar", architecture())),
            chart: dir.join(format!("bootlace-{VERSION}.tgz")),
            manifest: dir.join("bootlace.yaml"),
            helm_chart: dir.join("bootlace-helmchart.yaml"),
            checksums: dir.join("SHA256SUMS"),
        };

        lay_out_command(&product.binary, &scratch.join(&folder))?;
        let mut tar = Command::new("tar");
        tar.args([
            "--create",
            "--gzip",
            "--sort=name",
            "--owner=0",
            "--group=0",
            "--numeric-owner",
            "--file",
        ]);
        tar.arg(&dist.tarball).arg("--directory").arg(&scratch).arg(&folder).read()?;
        product.write_image(&image.to_string(), &dist.image)?;

        let chart = scratch.join("bootlace");
        Command::new("cp").arg("-R").arg(product::chart()).arg(&chart).read()?;
        let values = chart.join("values.yaml");
        fs::write(&values, with_image(&fs::read_to_string(&values)?, image)?)?;
        Command::new(&helm).arg("package").arg(chart).arg("--destination").arg(dir).read()?;
        let mut template = Command::new(helm);
        template.args(["template", "--namespace=kube-system", "--kube-version", FLAT_KUBERNETES, "bootlace"]);
        fs::write(&dist.manifest, template.arg(&dist.chart).read()?)?;
        fs::write(&dist.helm_chart, helm_chart(&fs::read(&dist.chart)?))?;

        let line = |file: &&Path| {
            Ok(format!("{}  {}\n", sha256(&fs::read(file)?), file.file_name().unwrap_or_default().display()))
        };
        let files = dist.files();
        let sums =
            files.iter().filter(|file| **file != dist.checksums).map(line).collect::<Result<String>>()?;
        fs::write(&dist.checksums, sums)?;
        fs::remove_dir_all(scratch)?;
        Ok(dist)
    }

    pub fn files(&self) -> [&Path; 6] {
        [&self.tarball, &self.image, &self.chart, &self.manifest, &self.helm_chart, &self.checksums]
    }
}

fn lay_out_command(binary: &Path, dir: &Path) -> Result<()> {
    let (completions, man) = (dir.join("completions"), dir.join("man"));
    [&completions, &man].into_iter().try_for_each(fs::create_dir_all)?;
    fs::copy(binary, dir.join("bootlace"))?;
    fs::copy(artifacts::workspace().join("LICENSE"), dir.join("LICENSE"))?;
    for (shell, file) in [("bash", "bootlace.bash"), ("fish", "bootlace.fish"), ("zsh", "_bootlace")] {
        fs::write(completions.join(file), Command::new(binary).args(["completions", shell]).read()?)?;
    }
    Command::new(binary).env_clear().arg("man-pages").arg(man).read().map(drop)
}

/// The chart's values with another default image. They are edited as text, which keeps their comments.
fn with_image(values: &str, image: &ImageName) -> Result<String> {
    let default: ImageName = artifacts::IMAGE.parse()?;
    let mut values = values.to_owned();
    // An empty tag follows the chart's version. `helm upgrade --reuse-values` would keep any other.
    let tag = if image.tag == VERSION { "" } else { &image.tag };
    for (key, old, new) in [
        ("repository", default.repository.as_str(), image.repository.clone()),
        ("tag", r#""""#, format!("{tag:?}")),
    ] {
        let old = format!("\n  {key}: {old}\n");
        ensure!(values.matches(&old).count() == 1, "the chart's values must have `{}` once", old.trim());
        values = values.replace(&old, &format!("\n  {key}: {new}\n"));
    }
    Ok(values)
}

fn helm_chart(chart: &[u8]) -> String {
    format!(
        "\
# Bootlace {VERSION} for RKE2 and k3s. Put it in server/manifests, and values in a HelmChartConfig of the same name.
apiVersion: helm.cattle.io/v1
kind: HelmChart
metadata:
  name: bootlace
  namespace: kube-system
spec:
  # Without this the job that installs the chart would wait for a pod network.
  bootstrap: true
  targetNamespace: kube-system
  chartContent: {}
",
        BASE64_STANDARD.encode(chart)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_other_than_the_version_is_written_into_the_chart() {
        let values = "image:\n  repository: localhost/bootlace\n  tag: \"\"\n";
        let tag_of = |image: &str| {
            with_image(values, &image.parse().unwrap())
                .unwrap()
                .split_off("image:\n  repository: example.com/b\n".len())
        };
        assert_eq!(
            [tag_of("example.com/b"), tag_of("example.com/b:1.10")],
            ["  tag: \"\"\n", "  tag: \"1.10\"\n"]
        );
    }

    #[test]
    fn an_images_name_is_completed_or_refused() {
        let parse = |text: &str| {
            text.parse::<ImageName>().map_or_else(|error| error.to_string(), |name| name.to_string())
        };
        assert_eq!(parse("example.com:5000/a/b"), format!("example.com:5000/a/b:{VERSION}"));
        assert_eq!(parse("localhost/b:1.10"), "localhost/b:1.10");
        for (text, complaint) in [
            ("team/bootlace", "start with the registry"),
            ("https://example.com/b", "start with the registry"),
            ("example.com/Team/b", "small letters"),
            ("example.com/b@sha256:00", "not a digest"),
            ("example.com/b:", "a tag has"),
            ("example.com/b:1\n  x: y", "a tag has"),
        ] {
            assert!(parse(text).contains(complaint), "{text}: {}", parse(text));
        }
    }
}
