//! The directory into which the command unpacks its copy of the agent.
//!
//! A file there is whole or absent, and nobody else can change it. A good one is never replaced:
//! over NFS, that would crash the jobs on other nodes that have it mapped.

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, process};

use anyhow::{Result, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, eaccess, geteuid};
use utpx_model::AGENT_FILE_NAME;

use super::trust::Trust;
use super::{is_noexec, variable};

const VARIABLE: &str = "UTPX_CACHE_DIR";
/// Root's `HOME` may be another user's, and root's commands often become one who cannot enter it.
const ROOT_DIRECTORY: &str = "/var/cache/utpx";
const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o444;

pub struct Cache {
    /// Without links, which others might be able to redirect.
    directory: PathBuf,
    trust: Trust,
}

impl Cache {
    /// Writes nothing.
    pub fn choose() -> Result<Self> {
        let uid = geteuid();
        let usual = if uid.is_root() {
            Some(ROOT_DIRECTORY.into())
        } else {
            let xdg = variable("XDG_CACHE_HOME").filter(|directory| directory.is_absolute());
            xdg.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|it| it.join("utpx"))
        };
        let is_writable =
            |directory: &PathBuf| eaccess(existing(directory), AccessFlags::W_OK).is_ok();
        let directory = variable(VARIABLE)
            .or_else(|| usual.filter(|directory| directory.is_absolute() && is_writable(directory)))
            .unwrap_or_else(|| env::temp_dir().join(format!("utpx-{uid}")));
        Self::at(&directory, Trust::of_this_user())
    }

    fn at(directory: &Path, trust: Trust) -> Result<Self> {
        let open = || {
            let directory = path::absolute(directory)?;
            let base = existing(&directory);
            let (real, missing) = (base.canonicalize()?, directory.strip_prefix(base)?);
            ensure!(!is_noexec(&real), "its filesystem is mounted noexec");
            let directory: PathBuf = real.components().chain(missing.components()).collect();
            trust.check(&real, &directory)?;
            Ok(Self { directory, trust })
        };
        open().map_err(|cause| refusal(directory, &cause))
    }

    /// The tracer knows the agent by its file's name, so the contents name a directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name).join(AGENT_FILE_NAME)
    }

    /// Any number of processes may do this at once.
    pub fn store(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let (directory, path) = (self.directory.join(name), self.path(name));
        let check = |path: &Path| self.trust.check(path, &self.directory);
        let is_there = || check(&path).is_ok() && has_contents(&path, bytes);
        let store = || {
            // A write past the limit would kill this process.
            let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
            ensure!(bytes.len() as u64 <= limit, "it is larger than `ulimit -f` allows");
            for directory in [&self.directory, &directory] {
                make_directory(directory)?;
                check(directory)?;
            }
            let staged = Staged::write(&directory, bytes)?;
            // Linking fails if another process came first, or if the filesystem has no links.
            if fs::hard_link(&staged.0, &path).is_err() && !is_there() {
                fs::rename(&staged.0, &path)?;
            }
            check(&path)
        };
        if !is_there() {
            store().map_err(|cause| refusal(&self.directory, &cause))?;
        }
        Ok(path)
    }
}

/// Open to all whatever the umask is, since a command may go on as another user.
fn make_directory(directory: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    builder.mode(DIRECTORY_MODE).recursive(true).create(directory.parent().unwrap_or(directory))?;
    match builder.recursive(false).create(directory) {
        Ok(()) => fs::set_permissions(directory, Permissions::from_mode(DIRECTORY_MODE)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

fn refusal(directory: &Path, cause: &anyhow::Error) -> anyhow::Error {
    anyhow!(
        "cannot unpack the agent into {}: {cause}; set {VARIABLE} to a directory of your own from \
         which programs can run",
        directory.display()
    )
}

/// The longest start of an absolute path that is there.
fn existing(path: &Path) -> &Path {
    path.ancestors().find(|directory| directory.exists()).unwrap_or(path)
}

fn has_contents(path: &Path, bytes: &[u8]) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == bytes.len() as u64)
        && fs::read(path).is_ok_and(|found| found == bytes)
}

/// A file under a name of its own, which goes with this value.
struct Staged(PathBuf);

impl Staged {
    fn write(directory: &Path, bytes: &[u8]) -> io::Result<Self> {
        // Nodes that share the directory can have the same pids.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let path = directory.join(format!(".new-{}-{now}", process::id()));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        let staged = Self(path);
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        file.sync_all().map(|()| staged)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::thread;

    use super::*;

    fn store(directory: &Path) -> Result<PathBuf> {
        Cache::at(directory, Trust::of_this_user())?.store("agent-1", b"the agent")
    }

    fn set_mode(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    #[test]
    fn many_at_once_leave_one_read_only_file_that_is_never_replaced() {
        let home = tempfile::tempdir().unwrap();
        let directory = home.path().join("a/b");
        let inode = || fs::metadata(store(&directory).unwrap()).unwrap().ino();
        let inodes =
            thread::scope(|scope| [(); 8].map(|()| scope.spawn(inode)).map(|it| it.join()));
        assert!(inodes.into_iter().all(|found| found.unwrap() == inode()));
        let path = store(&directory).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"the agent");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, FILE_MODE);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_file_that_is_damaged_or_open_to_others_or_a_link_is_replaced() {
        let home = tempfile::tempdir().unwrap();
        let path = store(home.path()).unwrap();
        let elsewhere = home.path().join("elsewhere");
        let damages: [&dyn Fn(); 3] = [
            &|| fs::write(&path, "the agenT").unwrap(),
            &|| fs::write(&path, "the agent").map(|()| set_mode(&path, 0o666)).unwrap(),
            &|| fs::write(&elsewhere, "the agent").and(symlink(&elsewhere, &path)).unwrap(),
        ];
        for damage in damages {
            fs::remove_file(&path).unwrap();
            damage();
            assert_eq!(fs::read(store(home.path()).unwrap()).unwrap(), b"the agent");
            assert_eq!(fs::symlink_metadata(&path).unwrap().mode(), libc::S_IFREG | FILE_MODE);
        }
    }

    #[test]
    fn a_directory_below_one_that_others_can_write_is_refused_and_left_alone() {
        let shared = tempfile::tempdir().unwrap();
        set_mode(shared.path(), 0o777);
        let error = store(&shared.path().join("cache")).unwrap_err().to_string();
        assert!(error.contains("other users can write") && error.contains(VARIABLE), "{error}");
        assert_eq!(fs::read_dir(shared.path()).unwrap().count(), 0);

        set_mode(shared.path(), 0o1777);
        assert!(store(&shared.path().join("cache")).is_ok());
    }

    #[test]
    fn the_path_has_no_link_in_it() {
        let home = tempfile::tempdir().unwrap();
        let (real, link) = (home.path().join("real"), home.path().join("link"));
        DirBuilder::new().mode(DIRECTORY_MODE).create(&real).and(symlink(&real, &link)).unwrap();
        assert!(store(&link.join("cache")).unwrap().starts_with(real.canonicalize().unwrap()));
    }
}
