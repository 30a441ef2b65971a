//! The cache directory into which the embedded agent is unpacked.
//!
//! A file there is complete or absent, and no other user can change it. A valid file is never
//! replaced: over NFS, that would crash the jobs on other nodes that have it mapped.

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

use super::trust::OwnershipCheck;
use super::{is_noexec, variable};

const VARIABLE: &str = "UTPX_CACHE_DIR";
/// Root's `HOME` may be another user's, and root's commands often switch to a user who cannot read
/// it.
const ROOT_DIRECTORY: &str = "/var/cache/utpx";
const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o444;

pub struct Cache {
    /// Canonical, because another user might be able to redirect a symlink.
    directory: PathBuf,
    ownership: OwnershipCheck,
}

impl Cache {
    /// Writes nothing.
    pub fn choose() -> Result<Self> {
        let uid = geteuid();
        let default = if uid.is_root() {
            Some(ROOT_DIRECTORY.into())
        } else {
            let xdg = variable("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .filter(|directory| directory.is_absolute());
            xdg.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|it| it.join("utpx"))
        };
        let is_writable =
            |directory: &PathBuf| eaccess(existing_ancestor(directory), AccessFlags::W_OK).is_ok();
        let directory = variable(VARIABLE)
            .map(PathBuf::from)
            .or_else(|| {
                default.filter(|directory| directory.is_absolute() && is_writable(directory))
            })
            .unwrap_or_else(|| env::temp_dir().join(format!("utpx-{uid}")));
        Self::at(&directory, OwnershipCheck::of_this_user())
    }

    fn at(directory: &Path, ownership: OwnershipCheck) -> Result<Self> {
        let open = || {
            let directory = path::absolute(directory)?;
            let base = existing_ancestor(&directory);
            let (real, missing) = (base.canonicalize()?, directory.strip_prefix(base)?);
            ensure!(!is_noexec(&real), "its filesystem is mounted noexec");
            let directory: PathBuf = real.components().chain(missing.components()).collect();
            ownership.check(&real, &directory)?;
            Ok(Self { directory, ownership })
        };
        open().map_err(|cause| unpack_error(directory, &cause))
    }

    /// The tracer recognises the agent by its file name, so the hash of the contents names the
    /// directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name).join(AGENT_FILE_NAME)
    }

    /// Any number of processes may do this at once.
    pub fn store(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let (directory, path) = (self.directory.join(name), self.path(name));
        let check = |path: &Path| self.ownership.check(path, &self.directory);
        let is_valid = || check(&path).is_ok() && has_contents(&path, bytes);
        let store = || {
            // A write past the limit would kill this process.
            let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
            ensure!(bytes.len() as u64 <= limit, "it is larger than `ulimit -f` allows");
            for directory in [&self.directory, &directory] {
                make_directory(directory)?;
                check(directory)?;
            }
            let temporary = TemporaryFile::write(&directory, bytes)?;
            // Linking fails if another process won the race, or if the filesystem has no hard
            // links.
            if fs::hard_link(&temporary.0, &path).is_err() && !is_valid() {
                fs::rename(&temporary.0, &path)?;
            }
            check(&path)
        };
        if !is_valid() {
            store().map_err(|cause| unpack_error(&self.directory, &cause))?;
        }
        Ok(path)
    }
}

/// World-readable whatever the umask is, since a command may switch to another user.
fn make_directory(directory: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    builder.mode(DIRECTORY_MODE).recursive(true).create(directory.parent().unwrap_or(directory))?;
    match builder.recursive(false).create(directory) {
        Ok(()) => fs::set_permissions(directory, Permissions::from_mode(DIRECTORY_MODE)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

fn unpack_error(directory: &Path, cause: &anyhow::Error) -> anyhow::Error {
    anyhow!(
        "cannot unpack the agent into {}: {cause}; set {VARIABLE} to a directory of your own from \
         which programs can run",
        directory.display()
    )
}

/// The longest prefix of an absolute path that exists.
fn existing_ancestor(path: &Path) -> &Path {
    path.ancestors().find(|directory| directory.exists()).unwrap_or(path)
}

fn has_contents(path: &Path, bytes: &[u8]) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == bytes.len() as u64)
        && fs::read(path).is_ok_and(|found| found == bytes)
}

/// A file with a unique name, which is removed on drop.
struct TemporaryFile(PathBuf);

impl TemporaryFile {
    fn write(directory: &Path, bytes: &[u8]) -> io::Result<Self> {
        // Nodes that share the directory can have the same pids.
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let path = directory.join(format!(".new-{}-{now}", process::id()));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        let temporary = Self(path);
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        file.sync_all().map(|()| temporary)
    }
}

impl Drop for TemporaryFile {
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
        Cache::at(directory, OwnershipCheck::of_this_user())?.store("agent-1", b"the agent")
    }

    fn set_mode(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    #[test]
    fn concurrent_unpacks_leave_one_read_only_file_that_is_never_replaced() {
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
    fn a_file_that_is_corrupt_world_writable_or_a_symlink_is_replaced() {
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
    fn the_path_has_no_symlink_in_it() {
        let home = tempfile::tempdir().unwrap();
        let (real, link) = (home.path().join("real"), home.path().join("link"));
        DirBuilder::new().mode(DIRECTORY_MODE).create(&real).and(symlink(&real, &link)).unwrap();
        assert!(store(&link.join("cache")).unwrap().starts_with(real.canonicalize().unwrap()));
    }
}
