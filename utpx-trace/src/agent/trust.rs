//! Checks that no other user can replace a file that this user's programs are about to load.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use nix::unistd::{Gid, Group, Uid, User, geteuid};

pub struct OwnershipCheck {
    user: Uid,
    /// Whoever can replace the user's home directory already controls the account, so its ancestors
    /// are not checked.
    home: Option<PathBuf>,
}

impl OwnershipCheck {
    pub fn of_this_user() -> Self {
        let user = geteuid();
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        Self { user, home }
    }

    /// Fails unless only this user and root can change `path` and its ancestors, none of which may
    /// be a symlink. Above `own`, an owner from outside a rootless container is treated as root.
    pub fn check(&self, path: &Path, own: &Path) -> Result<()> {
        for step in path.ancestors() {
            let (found, shown) = (fs::symlink_metadata(step)?, step.display());
            let (owner, mode) = (Uid::from_raw(found.uid()), found.mode());
            ensure!(!found.is_symlink(), "{shown} is a link");
            let is_root = owner.is_root() || !step.starts_with(own) && is_unmapped(owner);
            ensure!(owner == self.user || is_root, "{shown} belongs to user {owner}");
            // In a sticky directory, others can add entries, and cannot remove ours.
            let is_sticky = found.is_dir() && mode & libc::S_ISVTX != 0;
            let is_shared = mode & libc::S_IWOTH != 0
                || mode & libc::S_IWGRP != 0 && !self.is_alone_in(Gid::from_raw(found.gid()));
            ensure!(is_sticky || !is_shared, "other users can write to {shown}");
            if owner == self.user && self.home.as_deref() == Some(step) {
                break;
            }
        }
        Ok(())
    }

    /// Many systems give each user a group of the same name, and a umask that lets it write.
    fn is_alone_in(&self, group: Gid) -> bool {
        let (Ok(Some(user)), Ok(Some(group))) = (User::from_uid(self.user), Group::from_gid(group))
        else {
            return false;
        };
        user.gid == group.gid
            && user.name == group.name
            && group.mem.iter().all(|member| *member == user.name)
    }
}

/// Whether `file` and its directory belong to root, this user or whoever installed `executable`. In
/// a directory such as `/tmp`, anyone can put a file beside the command.
pub fn has_trusted_owner(file: &Path, executable: &Path) -> bool {
    let installer = fs::metadata(executable).ok().map(|found| found.uid());
    let owners = [Some(0), Some(geteuid().as_raw()), installer];
    let is_theirs = |path: &Path| {
        let found = [fs::symlink_metadata(path), fs::metadata(path)];
        found.iter().all(|it| it.as_ref().is_ok_and(|it| owners.contains(&Some(it.uid()))))
    };
    file.ancestors().take(2).all(is_theirs)
}

/// In a rootless container, the host's root shows as a user that the container does not have.
fn is_unmapped(owner: Uid) -> bool {
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !is_in_map(&map, owner.as_raw()))
}

/// Each line of `uid_map` has a range's first id, the host's id for it, and its length.
fn is_in_map(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        matches!(numbers[..], [first, _, len] if (first..first + len).contains(&id.into()))
    })
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn ancestors_of_the_home_directory_are_not_checked() {
        let project = tempfile::tempdir().unwrap();
        let home = project.path().canonicalize().unwrap().join("home");
        fs::create_dir(&home).unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(&project, Permissions::from_mode(0o777)).unwrap();
        assert!(
            OwnershipCheck { user: geteuid(), home: Some(home.clone()) }
                .check(&home, &home)
                .is_ok()
        );
        assert!(OwnershipCheck { user: geteuid(), home: None }.check(&home, &home).is_err());
    }

    #[test]
    fn only_a_user_namespace_leaves_ids_out() {
        assert!(is_in_map("         0          0 4294967295\n", 65534));
        let rootless = "0 1000 1\n1 100000 1000\n";
        assert!(is_in_map(rootless, 1000) && !is_in_map(rootless, 65534));
    }
}
