//! Container images as archives, with no container engine. The same files give the same bytes.

use std::env::consts;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

/// An image of one layer, whose programs are all in `/usr/bin`.
pub(crate) struct Image<'a> {
    pub name: &'a str,
    /// Static programs, each with its name in the image.
    pub programs: &'a [(&'a str, &'a Path)],
    /// Files of this machine, each at its own path.
    pub host_files: &'a [&'a str],
    /// More names for them: the link, which may be an absolute path, then the program.
    pub links: &'a [(&'a str, &'a str)],
    pub entrypoint: &'a [&'a str],
    pub command: &'a [&'a str],
}

impl Image<'_> {
    /// Writes an OCI archive, with the extra manifest that an older `docker load` needs.
    pub fn write(&self, file: &Path) -> Result<()> {
        let mut archive = Builder::new(Vec::new());
        let layer = add_blob(&mut archive, "layer.v1.tar", &self.layer()?)?;
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin"], "Entrypoint": self.entrypoint, "Cmd": self.command},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = add_blob(&mut archive, "config.v1+json", config.to_string().as_bytes())?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [layer],
        });
        let mut manifest = add_blob(&mut archive, "manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["annotations"] =
            json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name});

        let docker =
            json!([{"Config": blob_path(&config), "RepoTags": [self.name], "Layers": [blob_path(&layer)]}]);
        for (path, content) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            ("manifest.json", docker),
        ] {
            add(&mut archive, EntryType::Regular, 0o644, path, content.to_string().as_bytes())?;
        }
        replace(file, |partial| Ok(fs::write(partial, archive.into_inner()?)?))
    }

    fn layer(&self) -> Result<Vec<u8>> {
        let mut layer = Builder::new(Vec::new());
        add(&mut layer, EntryType::Directory, 0o755, "usr/", &[])?;
        add(&mut layer, EntryType::Directory, 0o755, "usr/bin/", &[])?;
        for (name, file) in self.programs {
            let program = fs::read(file).with_context(|| format!("reading {}", file.display()))?;
            add(&mut layer, EntryType::Regular, 0o755, &format!("usr/bin/{name}"), &program)?;
        }
        for path in self.host_files {
            add(&mut layer, EntryType::Regular, 0o755, path.trim_start_matches('/'), &fs::read(path)?)?;
        }
        for (link, program) in self.links {
            layer.append_link(
                &mut header(EntryType::Symlink, 0o777, 0),
                link.strip_prefix('/').map_or(format!("usr/bin/{link}"), String::from),
                format!("/usr/bin/{program}"),
            )?;
        }
        Ok(layer.into_inner()?)
    }
}

/// Replaces a file in one step, since another process may be reading or running it.
pub(crate) fn replace(file: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let partial = file.with_extension(format!("{}.partial", std::process::id()));
    write(&partial).with_context(|| format!("writing {}", file.display()))?;
    Ok(fs::rename(partial, file)?)
}

/// This machine's architecture, as Go and the OCI name it.
pub(crate) fn architecture() -> &'static str {
    match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Adds a blob and returns its descriptor.
fn add_blob(archive: &mut Builder<Vec<u8>>, kind: &str, content: &[u8]) -> Result<Value> {
    let descriptor = json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": format!("sha256:{}", sha256(content)),
        "size": content.len(),
    });
    add(archive, EntryType::Regular, 0o644, &blob_path(&descriptor), content)?;
    Ok(descriptor)
}

fn blob_path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

fn add(archive: &mut Builder<Vec<u8>>, kind: EntryType, mode: u32, path: &str, content: &[u8]) -> Result<()> {
    Ok(archive.append_data(&mut header(kind, mode, content.len()), path, content)?)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
