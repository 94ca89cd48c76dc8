//! Holds the source to the structure that ARCHITECTURE.md describes: imports point one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// A module's path from the crate's root, such as `["daemon", "proxy"]`. Each file is one module.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// Collects the paths that a file names, apart from its tests.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn add_tree(&mut self, mut prefix: Vec<String>, tree: &syn::UseTree) {
        match tree {
            syn::UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                self.add_tree(prefix, &path.tree);
            }
            syn::UseTree::Name(syn::UseName { ident }) | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
                prefix.push(ident.to_string());
                self.0.push(prefix);
            }
            syn::UseTree::Glob(_) => self.0.push(prefix),
            syn::UseTree::Group(group) => {
                for item in &group.items {
                    self.add_tree(prefix.clone(), item);
                }
            }
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// The path in `pub(in path)` imports nothing.
    fn visit_vis_restricted(&mut self, _: &syn::VisRestricted) {}

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            visit::visit_item_mod(self, item);
        }
    }
}

fn read_sources(directory: &Path, parent: &Module, sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if name.ends_with("tests") || (parent.is_empty() && ["lib", "main"].contains(&name)) {
            continue;
        }
        let module = [parent.clone(), vec![name.into()]].concat();
        if path.is_dir() {
            read_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(module, fs::read_to_string(&path).unwrap());
        }
    }
}

/// The other file that a path leads to, if it leads to one of ours.
fn resolve(from: &Module, path: &[String], sources: &BTreeMap<Module, String>) -> Option<Module> {
    let mut module = from.clone();
    for segment in path {
        match segment.as_str() {
            "crate" => module.clear(),
            "self" => {}
            "super" => {
                module.pop();
            }
            _ => {
                let child = [module.clone(), vec![segment.clone()]].concat();
                if !sources.contains_key(&child) {
                    break;
                }
                module = child;
            }
        }
    }
    (module != *from && !module.is_empty()).then_some(module)
}

fn imports_of(sources: &BTreeMap<Module, String>) -> Imports {
    let mut imports = Imports::new();
    for (module, text) in sources {
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(text).unwrap());
        imports.insert(module.clone(), paths.0.iter().filter_map(|path| resolve(module, path, sources)).collect());
    }
    imports
}

fn our_imports() -> Imports {
    let mut sources = BTreeMap::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Module::new(), &mut sources);
    imports_of(&sources)
}

/// The files that import themselves by way of others.
fn in_circles(imports: &Imports) -> Vec<String> {
    let leads_back = |start: &&Module| {
        let mut reached = BTreeSet::new();
        let mut to_visit: Vec<_> = imports[*start].iter().collect();
        while let Some(module) = to_visit.pop() {
            if reached.insert(module) {
                to_visit.extend(&imports[module]);
            }
        }
        reached.contains(start)
    };
    imports.keys().filter(leads_back).map(|module| module.join("/")).collect()
}

/// Each module's row in the table of ARCHITECTURE.md, counted from the top.
fn layers() -> BTreeMap<&'static str, usize> {
    let table = include_str!("../ARCHITECTURE.md").lines().skip_while(|line| *line != "| Modules | Job |");
    let mut layers = BTreeMap::new();
    for (layer, row) in table.take_while(|line| line.starts_with('|')).enumerate() {
        let first_cell = row.split('|').nth(1).unwrap();
        for module in first_cell.split('`').skip(1).step_by(2) {
            layers.insert(module, layer);
        }
    }
    layers
}

#[test]
fn a_module_imports_only_from_the_layers_below_it() {
    let layers = layers();
    let layer_of = |module: &Module| match layers.get(module[0].as_str()) {
        Some(layer) => *layer,
        None => panic!("ARCHITECTURE.md lacks the module {}", module[0]),
    };
    let mut downward = 0;
    let mut wrong = Vec::new();
    for (from, targets) in our_imports() {
        for to in targets.iter().filter(|to| to[0] != from[0]) {
            if layer_of(to) > layer_of(&from) {
                downward += 1;
            } else {
                wrong.push(format!("{} imports {}", from.join("/"), to.join("/")));
            }
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert!(downward > 0, "no import was found");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(in_circles(&our_imports()), [""; 0]);
}

#[test]
fn a_circle_is_found_through_every_form_of_path() {
    let sources = [
        ("a", "mod b; fn f() { b::g() }"),
        ("a/b", "use crate::{c::H, d};"),
        ("c", "struct H(super::a::T);"),
        ("d", "mod tests { use crate::a; }"),
    ];
    let sources = sources.map(|(path, text)| (path.split('/').map(String::from).collect(), text.into()));
    assert_eq!(in_circles(&imports_of(&sources.into())), ["a", "a/b", "c"]);
}
