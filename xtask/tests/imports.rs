//! No two sibling modules of a crate in `crates/` import each other, directly or by way of others.
//!
//! An import counts for the two siblings that its ends lie in, however deep. A name that a parent re-exports counts
//! for the module that it comes from. Tests may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree};

type ModulePath = Vec<String>;

/// The paths that one crate's modules mention, made absolute.
#[derive(Default)]
struct Imports {
    modules: BTreeSet<ModulePath>,
    mentions: BTreeSet<(ModulePath, ModulePath)>,
    /// What each `use` makes a name stand for.
    aliases: BTreeMap<ModulePath, ModulePath>,
}

struct Reader<'a> {
    imports: &'a mut Imports,
    /// Gives the text of a module's file.
    source: &'a dyn Fn(&[String]) -> String,
    module: ModulePath,
}

impl Reader<'_> {
    fn read_file(&mut self) {
        let file = syn::parse_file(&(self.source)(&self.module));
        self.visit_file(&file.unwrap_or_else(|error| panic!("{:?}: {error}", self.module)));
    }

    fn mention(&mut self, path: &[String]) -> ModulePath {
        let mut target = self.module.clone();
        for segment in path {
            match &**segment {
                "crate" => target.clear(),
                "super" => drop(target.pop()),
                "self" => {}
                _ => target.push(segment.clone()),
            }
        }
        self.imports.mentions.insert((self.module.clone(), target.clone()));
        target
    }

    fn read_use(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |path: &[String], name: &syn::Ident| [path, &[name.to_string()]].concat();
        let (name, alias) = match tree {
            UseTree::Path(path) => return self.read_use(&with(prefix, &path.ident), &path.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.read_use(prefix, tree)),
            UseTree::Glob(_) => return drop(self.mention(prefix)),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let target = self.mention(&with(prefix, name));
        self.imports.aliases.insert(with(&self.module, alias), target);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let is_cfg_test =
            |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
        attribute.path().is_ident("test") || attribute.meta.require_list().is_ok_and(is_cfg_test)
    })
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(ItemMod { attrs, .. })
            | Item::Fn(syn::ItemFn { attrs, .. })
            | Item::Use(ItemUse { attrs, .. })
                if is_for_tests(attrs) => {}
            Item::Use(item) => self.read_use(&[], &item.tree),
            Item::Mod(module) => {
                self.module.push(module.ident.to_string());
                self.imports.modules.insert(self.module.clone());
                match module.content {
                    Some(_) => visit::visit_item_mod(self, module),
                    None => self.read_file(),
                }
                self.module.pop();
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.mention(&Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string())));
        }
        visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

impl Imports {
    /// The module that defines what a path names.
    fn home(&self, path: &[String]) -> ModulePath {
        let depth = (1..=path.len()).take_while(|depth| self.modules.contains(&path[..*depth])).count();
        match path
            .get(..=depth)
            .and_then(|name| self.aliases.get(name).filter(|target| !target.starts_with(name)))
        {
            Some(target) => self.home(&[target, &path[depth + 1..]].concat()),
            None => path[..depth].to_vec(),
        }
    }

    /// Each module's imports of its siblings.
    fn between_siblings(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
        for (from, path) in &self.mentions {
            let to = self.home(path);
            if let Some(depth) = from.iter().zip(&to).position(|(one, other)| one != other) {
                edges.entry(from[..=depth].join("::")).or_default().insert(to[..=depth].join("::"));
            }
        }
        edges
    }
}

/// The imports that are part of a cycle, as `a -> b`.
fn cycles(source: &dyn Fn(&[String]) -> String) -> Vec<String> {
    let mut imports = Imports::default();
    Reader { imports: &mut imports, source, module: Vec::new() }.read_file();
    let edges = imports.between_siblings();
    let leads_to = |start: &String, goal: &String| {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
        while let Some(module) = pending.pop() {
            pending.extend(edges.get(module).into_iter().flatten().filter(|next| seen.insert(*next)));
        }
        seen.contains(goal)
    };
    let all = edges.iter().flat_map(|(from, targets)| targets.iter().map(move |to| (from, to)));
    all.filter(|(from, to)| leads_to(to, from)).map(|(from, to)| format!("{from} -> {to}")).collect()
}

fn module_file(root: &Path, module: &[String]) -> String {
    let base = root.with_file_name(module.join("/"));
    let files = if module.is_empty() {
        vec![root.into()]
    } else {
        vec![base.with_extension("rs"), base.join("mod.rs")]
    };
    files
        .iter()
        .find_map(|file| fs::read_to_string(file).ok())
        .unwrap_or_else(|| panic!("no file is {files:?}"))
}

#[test]
fn no_crate_has_an_import_cycle() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let crates = fs::read_dir(workspace.join("crates")).unwrap().map(|entry| entry.unwrap().path());
    let mut found = Vec::new();
    for directory in crates {
        let name = directory.file_name().unwrap().display();
        for root in
            ["src/lib.rs", "src/main.rs"].map(|root| directory.join(root)).iter().filter(|root| root.exists())
        {
            found.extend(
                cycles(&|module| module_file(root, module)).iter().map(|edge| format!("{name}: {edge}")),
            );
        }
    }
    assert!(found.is_empty(), "these imports form cycles:\n{}", found.join("\n"));
}

#[test]
fn a_cycle_is_found_through_submodules_and_re_exports_but_not_through_tests() {
    let with = |b: &str| {
        let source = format!(
            "pub use a::A; mod a {{ mod deep {{ use crate::{{b::B, c}}; }} }} mod b {{ {b} }} mod c {{}}"
        );
        cycles(&|_| source.clone())
    };
    assert_eq!(with("fn f() { super::a::g() }"), ["a -> b", "b -> a"]);
    assert_eq!(with("use crate::A;"), ["a -> b", "b -> a"]);
    assert_eq!(with("use crate::c::*; #[cfg(test)] mod tests { use crate::A; }"), [""; 0]);
}
