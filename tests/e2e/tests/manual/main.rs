//! The manual is accurate: its commands run, and its links, flags and variables exist.

mod commands;
mod references;

use std::fs;
use std::path::PathBuf;

use e2e::workspace;

e2e::main!();

struct Page {
    path: PathBuf,
    text: String,
}

fn pages() -> Vec<Page> {
    let docs = fs::read_dir(workspace().join("docs")).unwrap().map(|file| file.unwrap().path());
    let paths = ["README.md", "ARCHITECTURE.md"].map(|name| workspace().join(name));
    let paths = paths.into_iter().chain(docs).filter(|path| path.extension().unwrap() == "md");
    paths.map(|path| Page { text: fs::read_to_string(&path).unwrap(), path }).collect()
}
