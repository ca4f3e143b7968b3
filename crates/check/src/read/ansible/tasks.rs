//! Plays and tasks: which of them run, what they define, and what they install.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::pool::{Pool, Weight};
use crate::files::{Files, normalize};
use crate::plan::Install;
use crate::read::release::{self, Release, Standing};
use crate::source::lower_name;
use crate::syntax::yaml;
use crate::value::Value;

const NESTED: [&str; 5] = ["pre_tasks", "tasks", "post_tasks", "block", "always"];

/// The arguments of a task that calls one of these modules, by its short or its full name.
pub fn module<'a>(task: &'a Value, names: &[&str]) -> Option<&'a Value> {
    let called =
        task.entries().iter().find(|entry| names.contains(&entry.key.rsplit('.').next().unwrap_or("")));
    called.map(|entry| &entry.value)
}

/// A play or a task, and the tasks inside it.
fn with_nested(task: &Value) -> Vec<&Value> {
    [task].into_iter().chain(NESTED.iter().flat_map(|key| task.items_at(key)).flat_map(with_nested)).collect()
}

/// What a play's `vars_files` and `include_vars` name, in order.
pub fn variable_files(play: &Value) -> Vec<&Value> {
    let included = with_nested(play).into_iter().filter_map(|task| module(task, &["include_vars"]));
    let included =
        included.filter(|call| call.at("name").is_none()).map(|call| call.at("file").unwrap_or(call));
    play.at("vars_files").map_or(&[][..], Value::one_or_many).iter().chain(included).collect()
}

/// The file that a play or a task names, beside it or in a role's `folder`.
pub fn find(files: &Files, reference: &Value, folder: &str) -> Option<PathBuf> {
    let name = reference.text()?.trim_start_matches("file=");
    let name = name.strip_prefix("{{").and_then(|rest| rest.split_once("}}/")).map_or(name, |(_, rest)| rest);
    let dirs = reference
        .origin
        .path()
        .ancestors()
        .skip(1)
        .take(3)
        .flat_map(|dir| [dir.join(folder), dir.to_owned()]);
    dirs.map(|dir| normalize(&dir.join(name)))
        .find(|path| path.is_file() && (files.paths.contains(path) || files.claim(path).is_some()))
}

/// Adds the variables that plays and tasks define.
pub fn define(files: &Files, pool: &mut Pool, lists: &[Value]) {
    let mut included = HashSet::new();
    for outer in lists.iter().flat_map(Value::items) {
        let paths = variable_files(outer).into_iter().filter_map(|reference| find(files, reference, "vars"));
        for path in paths.filter(|path| weight(path).is_none() && included.insert(path.clone())) {
            let trees = files.load(&path).ok().and_then(|source| yaml::parse(&source).ok());
            trees.iter().flatten().for_each(|tree| pool.add(Weight::Play, tree));
        }
        for task in with_nested(outer) {
            task.at("vars").into_iter().for_each(|tree| pool.add(Weight::Play, tree));
            let facts =
                module(task, &["set_fact"]).map_or(&[][..], Value::entries).iter().map(|fact| &*fact.key);
            let unknown = Value::unknown("a task sets it", &task.origin);
            let names = facts.chain(task.at("register").and_then(Value::text));
            pool.add(Weight::Play, &Value::map(names.map(|name| (name, unknown.clone())), &task.origin));
        }
    }
}

/// How much a file of variables weighs, if its place makes it one.
pub fn weight(path: &Path) -> Option<Weight> {
    path.ancestors().skip(1).take(3).enumerate().find_map(|(depth, dir)| match &*lower_name(dir) {
        "group_vars" | "host_vars" => Some(Weight::Inventory),
        "defaults" if depth < 2 => Some(Weight::RoleDefault),
        "vars" if depth < 2 => Some(Weight::Play),
        _ => None,
    })
}

#[derive(Default)]
pub struct Run<'a> {
    /// The tasks that may run, each with whether its condition is open.
    pub tasks: Vec<(&'a Value, bool)>,
    /// Task files and templates that only tasks which never run refer to.
    pub unused: HashSet<PathBuf>,
}

pub fn run<'a>(files: &Files, pool: &Pool, lists: &'a [Value]) -> Run<'a> {
    let mut all = Vec::new();
    lists.iter().flat_map(Value::items).for_each(|task| flatten(pool, task, Some(true), &mut all));
    let referred = |task: &Value| {
        let included = module(task, &["include_tasks", "import_tasks", "include"])
            .map(|call| (call.at("file").unwrap_or(call), "tasks"));
        let (reference, folder) =
            included.or_else(|| Some((module(task, &["template", "copy"])?.at("src")?, "templates")))?;
        find(files, reference, folder)
    };
    let referred: Vec<Option<PathBuf>> = all.iter().map(|(task, _)| referred(task)).collect();
    let mut unused = HashSet::new();
    // Each round follows one more level of includes.
    for _ in 0..4 {
        let runs = |(task, holds): &(&Value, Option<bool>)| {
            *holds != Some(false) && !unused.contains(task.origin.path())
        };
        let used: HashSet<&PathBuf> = all
            .iter()
            .zip(&referred)
            .filter(|(task, _)| runs(task))
            .filter_map(|(_, path)| path.as_ref())
            .collect();
        unused = referred.iter().flatten().filter(|path| !used.contains(path)).cloned().collect();
    }
    all.retain(|(task, holds)| *holds != Some(false) && !unused.contains(task.origin.path()));
    Run { tasks: all.into_iter().map(|(task, holds)| (task, holds.is_none())).collect(), unused }
}

fn flatten<'a>(pool: &Pool, task: &'a Value, outer: Option<bool>, all: &mut Vec<(&'a Value, Option<bool>)>) {
    let own = task.at("when").map_or(Some(true), |when| pool.holds(when));
    let holds = if [outer, own].contains(&Some(false)) { Some(false) } else { outer.and(own) };
    all.push((task, holds));
    NESTED.iter().flat_map(|key| task.items_at(key)).for_each(|inner| flatten(pool, inner, holds, all));
}

/// The command line of a task that runs one.
pub fn command(task: &Value) -> Option<&Value> {
    let call = module(task, &["command", "shell", "raw"])?;
    Some(call.at("cmd").unwrap_or(call)).filter(|line| line.text().is_some())
}

/// The release of a task of `kubernetes.core.helm`.
pub fn helm_release(files: &Files, pool: &Pool, task: &Value) -> Option<Release> {
    let call = module(task, &["helm"])?;
    let argument =
        |names: &[&str]| names.iter().find_map(|name| call.at(name)).map(|value| pool.render(value));
    let version = argument(&["chart_version"]);
    let chart = argument(&["chart_ref"])
        .filter(|chart| chart.text().is_some())
        .or_else(|| argument(&["name", "release_name"]))?;
    let mut release =
        release::start(&chart, Install::ByHand, version.as_ref().and_then(Value::text).unwrap_or(""))?;
    if argument(&["state", "release_state"]).is_some_and(|state| state.text() == Some("absent")) {
        return None;
    }
    for file in call.at("values_files").map_or(&[][..], Value::one_or_many) {
        release.add_file(files, &find(files, file, "files").unwrap_or_default(), file);
    }
    release.add_values(argument(&["values", "release_values"]).as_ref());
    for pair in argument(&["set_values"]).iter().flat_map(Value::one_or_many) {
        release.add_assignments(pair.at("value").unwrap_or(pair));
    }
    release.standing =
        if release.values.trees().any(Value::is_map) { Standing::Command } else { Standing::Opaque };
    Some(release)
}
