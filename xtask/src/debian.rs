//! Unpacks Debian's packages into a directory. Installing them would take root, and could start a
//! service, change the boot menu or remove another package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, output};
use crate::system;

/// Fills `directory`, unless it is there, with those files of `packages` that match one of tar's
/// `patterns`, or with all if there is none.
pub fn unpack(
    directory: &Path,
    packages: impl Fn() -> Result<Vec<String>>,
    patterns: &[&str],
) -> Result<()> {
    if directory.exists() {
        return Ok(());
    }
    let parent = directory.parent().context("the directory has no parent")?;
    fs::create_dir_all(parent)?;
    let work = tempfile::tempdir_in(parent)?;
    let download = || {
        let mut apt = Command::new("apt-get");
        apt.args(["-qq", "-oAPT::Sandbox::User=root", "download"]).args(packages()?);
        shell::run(apt.current_dir(&work))
    };
    // apt's lists may be missing or old.
    download().or_else(|_| system::apt(&["update"]).and_then(|()| download()))?;
    let files: Vec<PathBuf> = fs::read_dir(&work)?.flatten().map(|file| file.path()).collect();
    let root = work.path().join("root");
    fs::create_dir(&root)?;
    for file in files {
        let mut reader = Command::new("dpkg-deb");
        let mut reader = reader.arg("--fsys-tarfile").arg(file).stdout(Stdio::piped()).spawn()?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--wildcards", "--directory"]).arg(&root).args(patterns);
        let extracted = shell::run(tar.stdin(reader.stdout.take().expect("it is piped")));
        drop(tar);
        let status = reader.wait()?;
        extracted?;
        ensure!(status.success(), "dpkg-deb failed ({status})");
    }
    Ok(fs::rename(root, directory)?)
}

/// `packages`, and whatever they need that this machine lacks.
pub fn with_dependencies(packages: &[&str]) -> Result<Vec<String>> {
    let mut plan = Command::new("apt-get");
    plan.args(["--simulate", "install", "--reinstall", "--no-install-recommends"]).args(packages);
    let plan = output(&mut plan)?;
    let names = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    Ok(names.map(str::to_owned).collect())
}

/// Of the packages whose names match and differ only in a number, the one with the greatest.
pub fn newest(regex: &str) -> Result<String> {
    let found = output(Command::new("apt-cache").args(["--names-only", "search", regex]))?;
    let names = found.lines().filter_map(|line| line.split(' ').next());
    let newest = names.max_by_key(|name| (name.len(), *name)).map(str::to_owned);
    newest.with_context(|| format!("this system has no package like {regex}"))
}
