//! A bundle as a gzipped tar file.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use super::Bundle;

pub const ENDING: &str = ".tar.gz";
pub(super) const OBJECTS: &str = "cluster.json";
const FOLDER: &str = "bootlace-bundle";
const LARGEST_UNPACKED: u64 = 1 << 30;

impl Bundle {
    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let missing: String = self.missing.iter().map(|line| format!("{line}\n")).collect();
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut archive = tar::Builder::new(GzEncoder::new(output, Compression::default()));
        for (path, text) in
            self.files.iter().map(|(path, text)| (&**path, text)).chain([("missing.txt", &missing)])
        {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o600);
            header.set_mtime(now);
            header.set_size(text.len() as u64);
            archive.append_data(&mut header, format!("{FOLDER}/{path}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish()?.flush()
    }
}

/// Hands `visit` the cluster's objects and each log, which are what `doctor` judges.
pub fn read_evidence(
    input: impl Read,
    mut visit: impl FnMut(&str, &mut dyn Read) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    for entry in tar::Archive::new(GzDecoder::new(input).take(LARGEST_UNPACKED)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.to_string_lossy().into_owned();
        if path.ends_with(OBJECTS) || path.ends_with(".log") {
            visit(&path, &mut entry)?;
        }
    }
    Ok(())
}

#[test]
fn what_is_written_is_read_and_a_node_names_no_other_folder() {
    let mut bundle = Bundle::default();
    let files =
        [("../../a.log", Ok("line".into())), ("routes.txt", Ok("x".into())), ("maps", Err("gone".into()))];
    bundle.add_node("n1", files.map(|(name, text)| (name.into(), text)).into());
    let (mut bytes, mut seen) = (Vec::new(), Vec::new());
    bundle.write(&mut bytes).unwrap();
    let collect = |path: &str, text: &mut dyn Read| {
        io::read_to_string(text).map(|text| seen.push(format!("{path}: {text}"))).map_err(Into::into)
    };
    read_evidence(&bytes[..], collect).unwrap();
    assert_eq!(seen, ["bootlace-bundle/nodes/n1/____a.log: line"]);
    assert_eq!(bundle.missing, ["nodes/n1/maps: gone"]);
    assert!(
        read_evidence(&bytes[..bytes.len() / 2], |_, text| Ok(io::read_to_string(text).map(drop)?)).is_err()
    );
}
