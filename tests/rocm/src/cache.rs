//! The per-user directory that holds what apt does not install, and the lock on it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{self, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

/// Names the cache directory, in place of `utpx` in the user's XDG cache.
pub const CACHE_VARIABLE: &str = "UTPX_ROCM_CACHE";

/// Root's tests run their programs as an ordinary user, who cannot enter root's home.
const ROOT_CACHE: &str = "/var/cache/utpx";

/// The cache directory. sudo changes `HOME`, so pass this on in [`CACHE_VARIABLE`].
pub fn cache_dir() -> Result<PathBuf> {
    let dir = choose(geteuid().is_root(), |name| std::env::var_os(name))
        .with_context(|| format!("HOME is not set; name a cache directory in {CACHE_VARIABLE}"))?;
    Ok(path::absolute(dir)?)
}

/// Waits for other installers, and excludes them until the file is dropped.
pub fn lock() -> Result<File> {
    let dir = cache_dir()?;
    let acquire = || {
        fs::create_dir_all(&dir)?;
        let file = File::create(dir.join("install.lock"))?;
        file.lock().map(|()| file)
    };
    acquire().with_context(|| {
        format!("cannot lock {}; name a writable directory in {CACHE_VARIABLE}", dir.display())
    })
}

fn choose(is_root: bool, variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let dir = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    dir(CACHE_VARIABLE)
        .or_else(|| is_root.then(|| ROOT_CACHE.into()))
        .or_else(|| Some(dir("XDG_CACHE_HOME")?.join("utpx")))
        .or_else(|| Some(dir("HOME")?.join(".cache/utpx")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)]) -> Option<PathBuf> {
        choose(false, |name| {
            variables.iter().find(|(n, _)| *n == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn the_most_specific_variable_wins() {
        let all = [(CACHE_VARIABLE, "/own"), ("XDG_CACHE_HOME", "/xdg"), ("HOME", "/home")];
        assert_eq!(chosen(&all), Some("/own".into()));
        assert_eq!(chosen(&all[1..]), Some("/xdg/utpx".into()));
        assert_eq!(chosen(&all[2..]), Some("/home/.cache/utpx".into()));
        assert_eq!(chosen(&[]), None);
    }

    #[test]
    fn root_s_cache_is_outside_its_home() {
        let home = |name: &str| (name == "HOME").then(|| "/root".into());
        assert_eq!(choose(true, home), Some(ROOT_CACHE.into()));
    }

    #[test]
    fn an_empty_variable_counts_as_unset() {
        let variables = [("XDG_CACHE_HOME", ""), ("HOME", "/home")];
        assert_eq!(chosen(&variables), Some("/home/.cache/utpx".into()));
    }
}
