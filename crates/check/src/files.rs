//! Finds and loads the files below the paths given. Nothing outside them or the working directory is read.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use crate::source::{Source, file_name, lower_name};
use crate::{Error, limits};

/// Folders of tools' own state and of other people's code.
const SKIPPED: [&str; 9] = [
    ".git",
    ".terraform",
    ".terragrunt-cache",
    ".venv",
    "venv",
    "node_modules",
    "__pycache__",
    "site-packages",
    "molecule",
];

pub struct Files {
    working_dir: PathBuf,
    roots: Vec<PathBuf>,
    /// The folders that the user gave, and those of the files.
    given: HashSet<PathBuf>,
    /// Every file found, as an absolute path.
    pub paths: BTreeSet<PathBuf>,
    /// Those that the user named one by one.
    pub named: HashSet<PathBuf>,
    /// Folders that could not be listed, and links to files that were not followed, each with the cause.
    pub passed_over: Vec<(PathBuf, String)>,
    loaded: RefCell<HashMap<PathBuf, Rc<Source>>>,
    claimed: RefCell<HashSet<PathBuf>>,
}

impl Files {
    /// No files at all.
    pub fn nowhere() -> Self {
        Self {
            working_dir: PathBuf::new(),
            roots: Vec::new(),
            given: HashSet::new(),
            paths: BTreeSet::new(),
            named: HashSet::new(),
            passed_over: Vec::new(),
            loaded: RefCell::default(),
            claimed: RefCell::default(),
        }
    }

    pub fn find(working_dir: &Path, paths: &[PathBuf]) -> Result<Self, Error> {
        let mut files = Self { working_dir: working_dir.to_owned(), ..Self::nowhere() };
        files.roots.extend(working_dir.canonicalize());
        for given in paths {
            let path = normalize(&working_dir.join(given));
            let metadata = fs::metadata(&path).map_err(|cause| files.unreadable(&path, cause))?;
            let dir = if metadata.is_dir() { &path } else { path.parent().unwrap_or(&path) };
            files.roots.extend(dir.canonicalize());
            files.given.insert(dir.to_owned());
            if metadata.is_dir() {
                files.walk(&path)?;
            } else {
                files.add_companions(&path, dir)?;
                files.named.insert(path.clone());
                files.paths.insert(path);
            }
        }
        Ok(files)
    }

    /// Adds what a file's own tool would read with it.
    fn add_companions(&mut self, path: &Path, dir: &Path) -> Result<(), Error> {
        let name = &*lower_name(path);
        let mut folders = vec![format!("{}.d", file_name(path))];
        if name.contains("hosts") || name.contains("inventory") || name.ends_with(".ini") {
            folders.extend(["group_vars".into(), "host_vars".into()]);
        }
        for folder in folders.iter().map(|folder| dir.join(folder)).filter(|folder| folder.is_dir()) {
            self.walk(&folder)?;
        }
        let belongs = |other: &str| match name {
            _ if name.ends_with(".tf") || name.contains(".tfvars") => {
                other.ends_with(".tf")
                    || other.starts_with("terraform.tfvars")
                    || other.contains(".auto.tfvars")
            }
            _ => name.starts_with("values") && other == "chart.yaml",
        };
        let siblings = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        self.paths.extend(siblings.filter(|sibling| belongs(&lower_name(sibling)) && sibling.is_file()));
        Ok(())
    }

    fn walk(&mut self, root: &Path) -> Result<(), Error> {
        let mut pending = vec![root.to_owned()];
        while let Some(dir) = pending.pop() {
            let entries = match fs::read_dir(&dir) {
                Ok(entries) => entries,
                Err(cause) if dir == root => return Err(self.unreadable(&dir, cause)),
                Err(cause) => {
                    self.passed_over.push((dir, cause.to_string()));
                    continue;
                }
            };
            for entry in entries.flatten() {
                let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
                let name = file_name(&path);
                if kind.is_dir() && !SKIPPED.contains(&name) {
                    pending.push(path);
                } else if kind.is_file() || (kind.is_symlink() && self.is_inside(&path)) {
                    self.paths.insert(path);
                } else if kind.is_symlink() && matches!(name, "group_vars" | "host_vars") {
                    // Inventories share their variables by a link. No other link to a folder is followed.
                    let nested = dir.components().any(|part| part.as_os_str() == name);
                    pending.extend((!nested && self.contains(&path)).then_some(path));
                } else if kind.is_symlink() && !path.is_dir() {
                    self.passed_over.push((path, "it links to no file below the paths given".into()));
                }
            }
            if self.paths.len() > limits::FILES {
                return Err(Error::TooManyFiles);
            }
        }
        Ok(())
    }

    fn contains(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|real| self.roots.iter().any(|root| real.starts_with(root)))
    }

    fn is_inside(&self, path: &Path) -> bool {
        path.is_file() && self.contains(path)
    }

    /// The files in and below a folder, in order.
    pub fn below<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        self.paths.range(dir.to_owned()..).take_while(move |path| path.starts_with(dir))
    }

    /// The outermost folder around a file that has one of these names, below what the user gave.
    pub fn folder_among<'a>(&self, path: &'a Path, names: &[&str]) -> Option<&'a Path> {
        let inner = path.ancestors().skip(1).take_while(|dir| !self.given.contains(*dir));
        inner.filter(|dir| names.contains(&lower_name(dir).trim_start_matches(['.', '_']))).last()
    }

    /// A path as the user would type it.
    pub fn name(&self, path: &Path) -> String {
        let shared = shared_depth(&self.working_dir, path);
        let up = self.working_dir.components().skip(shared).map(|_| Component::ParentDir);
        let relative: PathBuf = up.chain(path.components().skip(shared)).collect();
        if relative.as_os_str().is_empty() { ".".into() } else { relative.to_string_lossy().into_owned() }
    }

    fn unreadable(&self, path: &Path, cause: io::Error) -> Error {
        Error::Unreadable { name: self.name(path), cause }
    }

    pub fn load(&self, path: &Path) -> Result<Rc<Source>, Error> {
        if let Some(source) = self.loaded.borrow().get(path) {
            return Ok(source.clone());
        }
        let file = fs::File::open(path).map_err(|cause| self.unreadable(path, cause))?;
        let source =
            Source::new(self.name(path), path, &read_at_most(file, &self.name(path), limits::FILE_BYTES)?);
        self.loaded.borrow_mut().insert(path.to_owned(), source.clone());
        Ok(source)
    }

    /// Loads a file that another one refers to. It is then not read on its own as well.
    pub fn claim(&self, path: &Path) -> Option<Rc<Source>> {
        let path = normalize(path);
        let source = self.is_inside(&path).then(|| self.load(&path).ok())??;
        self.claimed.borrow_mut().insert(path);
        Some(source)
    }

    pub fn is_claimed(&self, path: &Path) -> bool {
        self.claimed.borrow().contains(path)
    }
}

/// Reads everything, or refuses as soon as there is too much.
pub fn read_at_most(input: impl Read, name: &str, limit: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    input
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::Unreadable { name: name.into(), cause })?;
    if bytes.len() as u64 > limit {
        Err(Error::TooLarge { name: name.into(), mebibytes: limit >> 20 })
    } else {
        Ok(bytes)
    }
}

/// How many leading components two paths have in common: the nearer they are, the more.
pub fn shared_depth(a: &Path, b: &Path) -> usize {
    a.components().zip(b.components()).take_while(|(a, b)| a == b).count()
}

pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(normal.pop()),
            _ => normal.push(part),
        }
    }
    normal
}
