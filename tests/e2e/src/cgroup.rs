//! A cgroup of a test's own, so that a trace of "every process" sees no others.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Skips the calling test without root, or without a cgroup v2 that is mounted for writing.
    #[expect(clippy::new_without_default, reason = "it can end the test")]
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        crate::require_root();
        let mounts = fs::read_to_string("/proc/self/mounts").expect("/proc is mounted");
        let root = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, point, "cgroup2", ..] => Some(Path::new(point)),
            _ => None,
        });
        let name =
            format!("utpx-test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let directory =
            root.map(|root| root.join(name)).filter(|directory| fs::create_dir(directory).is_ok());
        Self(directory.unwrap_or_else(|| crate::skip("it needs to make a cgroup v2")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The arguments with which `sh` moves into the cgroup `below` this one, and becomes `program`.
    pub fn entering(&self, below: &str, program: impl AsRef<OsStr>) -> Vec<std::ffi::OsString> {
        let directory = self.0.join(below);
        fs::create_dir_all(&directory).expect("the cgroup is ours");
        let script = r#"echo $$ >"$0/cgroup.procs" && exec "$@""#;
        ["-c".as_ref(), script.as_ref(), directory.as_os_str(), program.as_ref()]
            .map(OsStr::to_owned)
            .into()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        let deadline = Instant::now() + Duration::from_secs(5);
        while !remove(&self.0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn remove(directory: &Path) -> bool {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| entry.path().is_dir()).for_each(|entry| _ = remove(&entry.path()));
    fs::remove_dir(directory).is_ok()
}
