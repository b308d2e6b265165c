//! Keeps the architecture as docs/architecture.md describes it.

use std::collections::HashMap;
use std::fs;

use crate::support::repo;

/// Each top-level module with its layer, counted from the top. In `src/lib.rs`, a blank line
/// separates the layers.
fn layers() -> HashMap<String, usize> {
    let text = fs::read_to_string(repo("src/lib.rs")).unwrap();
    let mut layers = HashMap::new();
    for (layer, group) in text.split("\n\n").enumerate() {
        for name in group.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')) {
            layers.insert(name.to_owned(), layer);
        }
    }
    layers
}

/// Each file of the library, by its path under `src/`, with its text apart from comments.
fn sources() -> Vec<(String, String)> {
    let mut sources = Vec::new();
    for path in glob::glob(repo("src/**/*.rs").to_str().unwrap()).unwrap().flatten() {
        let name = path.strip_prefix(repo("src")).unwrap().to_str().unwrap().to_owned();
        let text = fs::read_to_string(&path).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        sources.push((name, code.collect::<Vec<&str>>().join("\n")));
    }
    sources.retain(|(name, _)| !["lib.rs", "main.rs"].contains(&name.as_str()));
    sources.retain(|(name, _)| !name.starts_with("bin/"));
    sources
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The top-level modules that a file names, as in `crate::store::Store` or `crate::{gpu, mail}`.
fn imported_modules<'a>(path: &str, code: &'a str) -> Vec<&'a str> {
    let depth = path.trim_end_matches("/mod.rs").split('/').count();
    let outside_tests = code.split("mod tests {").next().unwrap();
    let root_by_super = "super::".repeat(depth);
    let paths = code.split("crate::").skip(1).chain(outside_tests.split(&root_by_super).skip(1));

    let mut modules = Vec::new();
    for path in paths {
        let Some(list) = path.strip_prefix('{') else {
            modules.push(first_word(path));
            continue;
        };
        modules.push(first_word(list));
        let mut open_braces = 1;
        for (at, character) in list.char_indices() {
            match character {
                '{' => open_braces += 1,
                '}' if open_braces == 1 => break,
                '}' => open_braces -= 1,
                ',' if open_braces == 1 => modules.push(first_word(&list[at + 1..])),
                _ => {}
            }
        }
    }
    modules.retain(|name| !name.is_empty());
    modules
}

fn imports_that_do_not_point_down(path: &str, code: &str) -> Vec<String> {
    let layers = layers();
    let module = first_word(path);
    let mut imported = imported_modules(path, code);
    imported.retain(|other| *other != module && layers[*other] <= layers[module]);
    imported.into_iter().map(|other| format!("src/{path} imports {other}")).collect()
}

#[test]
fn every_import_points_down_a_layer() {
    let sources = sources();
    assert!(sources.len() > 100);
    let wrong: Vec<String> = sources
        .iter()
        .flat_map(|(path, code)| imports_that_do_not_point_down(path, code))
        .collect();
    assert!(wrong.is_empty(), "src/lib.rs lists the layers from the top: {wrong:#?}");
}

#[test]
fn the_check_finds_an_import_that_points_up_or_sideways() {
    for (path, code, count) in [
        ("store/read/runs.rs", "use crate::model::Run; use super::super::sql;", 0),
        ("store/read/runs.rs", "use crate::query::Query;", 1),
        ("store/read/runs.rs", "let name = crate::slurm::name();", 1),
        ("store/read/runs.rs", "use crate::{model::{Run, Span}, cli, web::Page,\n};", 2),
        ("store/mod.rs", "use super::cli::main;", 1),
    ] {
        assert_eq!(imports_that_do_not_point_down(path, code).len(), count, "{code}");
    }
}

/// A query is given no store, but it could open one of its own.
#[test]
fn nothing_that_answers_a_user_opens_the_store_past_the_privacy_rule() {
    let may_use_store = ["query/access/", "query/service/", "query/source.rs"];
    for (path, code) in sources() {
        let answers_users = ["query", "render", "web"].contains(&first_word(&path));
        if answers_users && !may_use_store.iter().any(|start| path.starts_with(start)) {
            assert!(!imported_modules(&path, &code).contains(&"store"), "src/{path}");
        }
    }
}
