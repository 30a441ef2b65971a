//! The user who called sudo. The command runs, and the report is created, as that user.

use std::env;
use std::ffi::CString;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid};

pub struct User {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    /// `None` for a uid that is not in the user database.
    account: Option<unistd::User>,
}

impl User {
    /// `None` without sudo, or when root called it.
    pub fn from_sudo() -> Result<Option<Self>> {
        let Some(uid) = id("SUDO_UID")?.filter(|&uid| uid != 0).map(Uid::from_raw) else {
            return Ok(None);
        };
        let account = unistd::User::from_uid(uid).context("cannot look up SUDO_UID")?;
        let gid = id("SUDO_GID")?.map(Gid::from_raw).or(account.as_ref().map(|user| user.gid));
        let gid = gid.context("SUDO_UID is set without SUDO_GID; set both or neither")?;
        let groups = match &account {
            Some(account) => unistd::getgrouplist(&CString::new(account.name.as_str())?, gid)
                .with_context(|| format!("cannot look up the groups of {}", account.name))?,
            None => vec![gid],
        };
        Ok(Some(Self { uid, gid, groups, account }))
    }

    /// Runs `action` with the user's permissions and none of root's.
    pub fn impersonate<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        let switch = || {
            let (uid, gid, groups) = (unistd::geteuid(), unistd::getegid(), unistd::getgroups()?);
            unistd::setgroups(&self.groups)?;
            unistd::setegid(self.gid)?;
            unistd::seteuid(self.uid)?;
            let result = action();
            unistd::seteuid(uid)?;
            unistd::setegid(gid)?;
            unistd::setgroups(&groups).map(|()| result)
        };
        switch().with_context(|| format!("cannot act as user {}", self.uid))
    }

    /// Drops root permanently, and restores the variables that sudo changed for `command`.
    pub fn switch_permanently(&self, command: &mut Command) -> Result<()> {
        if let Some(account) = &self.account {
            command.env("HOME", &account.dir);
            command.env("USER", &account.name).env("LOGNAME", &account.name);
        }
        unistd::setgroups(&self.groups)
            .and_then(|()| unistd::setresgid(self.gid, self.gid, self.gid))
            .and_then(|()| unistd::setresuid(self.uid, self.uid, self.uid))
            .with_context(|| format!("cannot become user {}", self.uid))
    }
}

fn id(variable: &str) -> Result<Option<u32>> {
    let Some(text) = env::var_os(variable).filter(|text| !text.is_empty()) else { return Ok(None) };
    // To `setresuid`, -1 means "leave this id unchanged".
    let id = text.to_str().and_then(|text| text.parse().ok()).filter(|&id| id != u32::MAX);
    id.map(Some).with_context(|| format!("{variable} is {text:?}, which is no id; unset it"))
}
