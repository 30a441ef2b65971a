//! The files that a package has, laid out under a prefix.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::build::Built;
use crate::shell::{self, output};

/// The directories that differ between the formats.
pub struct Layout {
    pub library: &'static str,
    pub zsh: &'static str,
    pub has_unit: bool,
}

pub fn lay_out(built: &Built, layout: &Layout, prefix: &Path) -> Result<()> {
    let put = |name: &str, bytes: &[u8], mode| {
        let path = prefix.join(name);
        fs::create_dir_all(path.parent().expect("it is under the prefix"))?;
        fs::write(&path, bytes)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    let copy = |from: &Path, name: &str| -> Result<()> {
        let bytes = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        let runs = bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF");
        Ok(put(name, &bytes, if runs { 0o755 } else { 0o644 })?)
    };
    let source = e2e::workspace();
    copy(&built.command, "bin/utpx-trace")?;
    copy(&built.agent, &format!("{}/libutpx.so", layout.library))?;
    copy(&source.join("utpx-agent/include/utpx.h"), "include/utpx.h")?;
    if layout.has_unit {
        copy(&source.join("deploy/utpx.service"), "lib/systemd/system/utpx.service")?;
    }
    let mut documents = Vec::from(
        ["README.md", "ARCHITECTURE.md", "LICENSE-APACHE", "LICENSE-MIT"].map(String::from),
    );
    for directory in ["docs", "deploy"] {
        for file in fs::read_dir(source.join(directory))? {
            documents.push(format!("{directory}/{}", file?.file_name().display()));
        }
    }
    for name in documents {
        copy(&source.join(&name), &format!("share/doc/utpx/{name}"))?;
    }
    for (shell, name) in [
        ("bash", "share/bash-completion/completions/utpx-trace"),
        ("fish", "share/fish/vendor_completions.d/utpx-trace.fish"),
        ("zsh", &format!("share/zsh/{}/_utpx-trace", layout.zsh)),
    ] {
        let script = output(Command::new(&built.command).args(["completions", shell]))?;
        put(name, script.as_bytes(), 0o644)?;
    }
    let pages = prefix.join("share/man/man1");
    fs::create_dir_all(&pages)?;
    shell::run(Command::new(&built.command).arg("man-pages").arg(&pages))?;
    shell::run(Command::new("gzip").args(["--best", "--no-name", "--recursive"]).arg(pages))?;
    // Whatever the umask is.
    shell::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(prefix))
}
