//! `cargo xtask dist`: a .deb, an RPM and a tarball, of one build that runs on glibc 2.28.

mod build;
mod formats;
mod tree;

use std::fs;

use anyhow::Result;

use crate::system;

pub fn run() -> Result<()> {
    system::RPM.require()?;
    let directory = e2e::target_dir().join("dist");
    let work = e2e::target_dir().join("dist-build");
    let built = build::build(&work)?;
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir_all(&directory)?;
    for make in formats::ALL {
        let package = make(&built, tempfile::tempdir_in(&work)?.path(), &directory)?;
        println!("{} ({:.1} MB)", package.display(), fs::metadata(&package)?.len() as f64 / 1e6);
    }
    Ok(())
}
