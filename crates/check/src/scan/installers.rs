//! Inventories, and what tells which installer they are for and in which version.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::found::Found;
use crate::files::Files;
use crate::read::ansible::inventory::Inventory;
use crate::read::ansible::{self, Installer, Surroundings};
use crate::source::{Source, SyntaxError, extension, file_name};
use crate::value::{Origin, Value};

#[derive(Default)]
pub struct Installers {
    pub inventories: Vec<(PathBuf, Result<Inventory, SyntaxError>)>,
    around: Surroundings,
}

pub fn is_ini_inventory(source: &Source) -> bool {
    let is_header = |line: &str| {
        let name = line
            .split('#')
            .next()
            .unwrap_or("")
            .trim()
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        name.is_some_and(|name| {
            name.starts_with(char::is_alphabetic)
                && name.chars().all(|c| c.is_alphanumeric() || "_-:".contains(c))
        })
    };
    let is_ini = matches!(&*extension(&source.path), "" | "ini" | "cfg" | "txt");
    is_ini && source.file_name() != "ansible.cfg" && source.text.lines().any(is_header)
}

impl Installers {
    /// Plays, tasks, or the entries of a `requirements.yml`.
    pub fn read_list(&mut self, source: &Source, items: &[Value]) {
        self.around.copies_manifests |= !items.is_empty()
            && source.text.contains("server/manifests")
            && !source.text.contains("rke2_custom_manifests");
        for item in items {
            let installer =
                ["name", "src", "source"].iter().find_map(|key| Installer::named(item.text_at(key)));
            match installer.zip(item.at("version")) {
                Some((installer, version)) => {
                    self.around.pins.push((source.path.clone(), installer, version.clone()))
                }
                None if item.at("hosts").is_some() && ansible::is_installer_play(item) => {
                    self.around.plays.push(item.clone())
                }
                None => {}
            }
        }
    }

    /// The version of a Kubespray checkout or image, or of a role that Galaxy installed.
    pub fn read_installed_version(&mut self, source: &Source, document: &Value) {
        let installer = match source.file_name() {
            "galaxy.yml" => Installer::named(document.text_at("name")),
            ".galaxy_install_info" => {
                source.path.ancestors().nth(2).and_then(|role| Installer::named(file_name(role)))
            }
            _ => None,
        };
        if let Some((installer, version)) = installer.zip(document.at("version")) {
            self.around.pins.push((source.path.clone(), installer, version.clone()));
        }
    }

    /// The tag of Kubespray's image, wherever it is run from, and what a copy of the RKE2 role shows of its age.
    pub fn read_version_hints(&mut self, files: &Files, source: &Rc<Source>) {
        const IMAGE: &str = "kubespray/kubespray:v";
        let text = &source.text;
        if let Some(start) = text.find(IMAGE).map(|at| at + IMAGE.len()) {
            let tag = source.span(
                start
                    ..start
                        + text[start..]
                            .find(|c: char| !c.is_ascii_digit() && c != '.')
                            .unwrap_or(text.len() - start),
            );
            self.around.pins.push((
                source.path.clone(),
                Installer::Kubespray,
                Value::string(tag.text(), &Origin::Written(tag.clone())),
            ));
        }
        if source.path.ends_with("templates/kube-vip/kube-vip.yml.j2") && text.contains("rke2_api_ip") {
            let tasks =
                source.path.ancestors().nth(3).and_then(|role| files.claim(&role.join("tasks/main.yml")));
            let tasks = tasks.as_ref().map_or("", |tasks| &tasks.text);
            let versions = match tasks.find("kubevip.yml").zip(tasks.find("first_server.yml")) {
                _ if text.contains("admin.conf") => ">=1.32",
                Some((vip, server)) if vip < server => ">=1.26, <1.32",
                _ => ">=1.22.2, <1.26",
            };
            self.around.pins.push((
                source.path.clone(),
                Installer::Rke2Role,
                Value::string(versions, &Origin::Written(source.whole())),
            ));
        }
    }

    pub fn load(&mut self, files: &Files, found: &mut Found, variable_dirs: HashSet<&Path>) {
        let mut load = |home: &Path, inventory: Result<Inventory, SyntaxError>| {
            match inventory.and_then(|inventory| ansible::Project::load(files, home, inventory, &self.around))
            {
                Ok(project) => found.ansible.extend(project),
                Err(error) => found.broken.push(error),
            }
            found.ansible.len() + found.broken.len()
        };
        let mut loaded = 0;
        for (home, inventory) in std::mem::take(&mut self.inventories) {
            loaded = load(&home, inventory);
        }
        // Variables that no inventory claimed belong to one that is generated or kept elsewhere.
        let mut homes: Vec<&Path> = variable_dirs.into_iter().collect();
        homes.retain(|dir| files.below(&dir.join("group_vars")).any(|path| !files.is_claimed(path)));
        homes.sort_unstable();
        if homes.is_empty() && loaded == 0 {
            // Other roles are called `rke2` too, so a playbook alone must name this one or its variables.
            let is_ours = |play: &&Value| {
                play.origin.span().is_some_and(|at| {
                    ["lablabs", "rke2_cni", "rke2_ha_mode"].iter().any(|word| at.text().contains(word))
                })
            };
            homes.extend(
                self.around
                    .plays
                    .iter()
                    .filter(is_ours)
                    .filter_map(|play| Some(play.origin.span()?.source.path.as_path())),
            );
        }
        for home in homes {
            load(home, Ok(Inventory::default()));
        }
    }
}
