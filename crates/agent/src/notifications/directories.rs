//! Hears from inotify when the directories that the agent relies on change.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use bootlace_datapath::bpf::PIN_ROOT;
use bootlace_model::settings::Cni;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};

use crate::store::{RUN_DIR, STATE_DIR, endpoints, files};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Area {
    State,
    Cni,
    Pins,
    VipReports,
}

impl Area {
    /// Where only the agent adds files, only damage is of interest.
    fn flags(self) -> Flags {
        let damage = Flags::IN_DELETE | Flags::IN_MOVED_FROM | Flags::IN_MODIFY | Flags::IN_MOVE_SELF;
        match self {
            Self::State | Self::Pins => damage,
            // Not while a file is written in place: it would be read half done.
            Self::Cni | Self::VipReports => {
                damage.difference(Flags::IN_MODIFY) | Flags::IN_CLOSE_WRITE | Flags::IN_MOVED_TO
            }
        }
    }
}

fn wanted(cni: &Cni) -> [(Area, PathBuf); 10] {
    [
        (Area::State, RUN_DIR.into()),
        (Area::State, Path::new(RUN_DIR).join(endpoints::FOLDER)),
        (Area::State, STATE_DIR.into()),
        (Area::State, Path::new(STATE_DIR).join(endpoints::FOLDER)),
        (Area::Cni, Path::new(&cni.conf_path).into()),
        (Area::Cni, Path::new(&cni.bin_path).into()),
        (Area::Pins, PIN_ROOT.into()),
        (Area::Pins, Path::new(PIN_ROOT).join("maps")),
        (Area::Pins, Path::new(PIN_ROOT).join("links")),
        (Area::VipReports, bootlace_vip::report::DIRECTORY.into()),
    ]
}

pub struct Directories {
    /// `None` on a host that has used up its inotify instances.
    inotify: Option<Inotify>,
    watches: HashMap<WatchDescriptor, (Area, PathBuf)>,
}

impl Directories {
    pub fn open() -> Self {
        Self {
            inotify: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok(),
            watches: HashMap::new(),
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// A directory that was not watched until now, or cannot be, counts as changed. So does one that is missing,
    /// unless its parent's watch would tell of its going.
    pub fn watch(&mut self, cni: &Cni, mut changed: impl FnMut(Area)) {
        for (area, path) in wanted(cni) {
            if self.is_watched(Some(&path)) {
                continue;
            }
            match self.inotify.as_ref().map(|inotify| inotify.add_watch(&path, area.flags())) {
                Some(Err(nix::Error::ENOENT)) if self.is_watched(path.parent()) => continue,
                Some(Ok(watch)) => _ = self.watches.insert(watch, (area, path)),
                _ => {}
            }
            changed(area);
        }
    }

    fn is_watched(&self, path: Option<&Path>) -> bool {
        self.watches.values().any(|(_, watched)| Some(&**watched) == path)
    }

    pub fn drain(&mut self, mut changed: impl FnMut(Area)) {
        let Some(inotify) = &self.inotify else { return };
        for event in std::iter::from_fn(|| inotify.read_events().ok()).flatten() {
            if event.mask.contains(Flags::IN_Q_OVERFLOW) {
                self.watches.values().for_each(|(area, _)| changed(*area));
            }
            let is_draft =
                event.name.is_some_and(|name| name.as_encoded_bytes().ends_with(files::DRAFT.as_bytes()));
            if let Some((area, _)) = self.watches.get(&event.wd).filter(|_| !is_draft) {
                changed(*area);
            }
            // Neither the directory nor any below it is at its path any more.
            if event.mask.intersects(Flags::IN_IGNORED | Flags::IN_MOVE_SELF)
                && let Some((_, gone)) = self.watches.get(&event.wd).cloned()
            {
                let stale = self.watches.extract_if(|_, (_, path)| path.starts_with(&gone));
                stale.for_each(|(watch, _)| _ = inotify.rm_watch(watch));
            }
        }
    }
}
