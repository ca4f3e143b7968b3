//! A file of whole lines, which moves to `NAME.1` when it is full.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;

use bootlace_model::settings::StaticExport;
use flate2::Compression;
use flate2::write::GzEncoder;

pub struct RotatedFile {
    path: PathBuf,
    largest: u64,
    backups: u32,
    compresses: bool,
}

impl RotatedFile {
    pub fn new(settings: &StaticExport) -> Self {
        let (path, largest) = (settings.file_path.clone().into(), u64::from(settings.file_max_size_mb) << 20);
        Self { path, largest, backups: settings.file_max_backups, compresses: settings.file_compress }
    }

    /// Opens the file each time, so that it comes back after anyone has moved or deleted it.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        if fs::metadata(&self.path)
            .is_ok_and(|it| it.is_file() && it.len() > 0 && it.len() + lines.len() as u64 > self.largest)
        {
            self.rotate()?;
        }
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = private().append(true).open(&self.path)?;
        let length = file.metadata()?.len();
        // A full disk must not leave half a line.
        file.write_all(lines).inspect_err(|_| drop(file.set_len(length)))
    }

    fn backup(&self, number: u32) -> PathBuf {
        self.path.with_added_extension(if self.compresses {
            format!("{number}.gz")
        } else {
            number.to_string()
        })
    }

    fn rotate(&self) -> io::Result<()> {
        let first = self.backup(1);
        // After a failed try the first place is free already, and no more backups must go.
        for number in (1..self.backups).rev().filter(|number| first.exists() && self.backup(*number).exists())
        {
            fs::rename(self.backup(number), self.backup(number + 1))?;
        }
        match (self.backups, self.compresses) {
            (0, _) => {}
            (_, false) => return fs::rename(&self.path, first),
            (_, true) => {
                let mut packed =
                    GzEncoder::new(private().write(true).truncate(true).open(&first)?, Compression::fast());
                let copied =
                    io::copy(&mut File::open(&self.path)?, &mut packed).and_then(|_| packed.finish());
                copied.inspect_err(|_| drop(fs::remove_file(&first)))?;
            }
        }
        fs::remove_file(&self.path)
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true);
    options
}

#[test]
fn only_the_newest_lines_are_kept() {
    for compresses in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let mut file =
            RotatedFile { path: directory.path().join("flows.log"), largest: 4, backups: 2, compresses };
        (1..=7).for_each(|number| file.append(format!("{number}\n").as_bytes()).unwrap());
        let read = |number| match File::open(file.backup(number)).unwrap() {
            packed if compresses => io::read_to_string(flate2::read::GzDecoder::new(packed)).unwrap(),
            plain => io::read_to_string(plain).unwrap(),
        };
        assert_eq!([read(2), read(1), fs::read_to_string(&file.path).unwrap()], ["3\n4\n", "5\n6\n", "7\n"]);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 3);
    }
}
