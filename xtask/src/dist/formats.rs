//! The three packages. Each function works in an empty directory, and returns the file that it made.
//!
//! Installing starts no daemon. An upgrade restarts one that is running, and a removal stops it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::build::{Built, GLIBC};
use super::tree::{Layout, lay_out};
use crate::shell::{self, output};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "Finds and fixes GPU programs that lose time to managed memory";
const DESCRIPTION: &str = "\
utpx-trace watches HIP and CUDA calls with eBPF, in one process or on a whole
machine. Its agent mirrors a program's managed memory on the GPU.";
const AFTER_INSTALLING: &str = "if [ -d /run/systemd/system ]; then
    systemctl daemon-reload && systemctl try-restart utpx.service || true
fi";
const BEFORE_REMOVING: &str = "if [ -d /run/systemd/system ]; then
    systemctl disable --now utpx.service || true
fi";

type Format = fn(&Built, &Path, &Path) -> Result<PathBuf>;

pub const ALL: [Format; 3] = [deb, rpm, tarball];

fn deb(built: &Built, work: &Path, out: &Path) -> Result<PathBuf> {
    let layout = Layout { library: "lib", zsh: "vendor-completions", has_unit: true };
    lay_out(built, &layout, &work.join("usr"))?;
    let in_work = |script| output(Command::new("sh").args(["-c", script]).current_dir(work));
    let (kib, sums) =
        (in_work("du -sk usr | cut -f1")?, in_work("find usr -type f | xargs md5sum")?);
    let control = format!(
        "Package: utpx\nVersion: {VERSION}\nArchitecture: amd64\nMaintainer: The utpx project\n\
         Installed-Size: {}\nDepends: libc6 (>= {GLIBC}), libgcc-s1 | libgcc1\nSection: science\n\
         Priority: optional\nDescription: {SUMMARY}\n {}\n",
        kib.trim(),
        DESCRIPTION.replace('\n', "\n ")
    );
    let directory = work.join("DEBIAN");
    fs::create_dir(&directory)?;
    for (name, text, mode) in [
        ("control", control, 0o644),
        ("md5sums", sums, 0o644),
        ("postinst", format!("#!/bin/sh\n{AFTER_INSTALLING}\n"), 0o755),
        ("prerm", format!("#!/bin/sh\n[ \"$1\" = remove ] || exit 0\n{BEFORE_REMOVING}\n"), 0o755),
    ] {
        fs::write(directory.join(name), text)?;
        fs::set_permissions(directory.join(name), Permissions::from_mode(mode))?;
    }
    for directory in [work, &directory] {
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    let package = out.join(format!("utpx_{VERSION}_amd64.deb"));
    // An old dpkg cannot read zstd, which some make by default.
    let mut pack = Command::new("dpkg-deb");
    output(pack.args(["--root-owner-group", "-Zxz", "--build"]).arg(work).arg(&package))?;
    Ok(package)
}

fn rpm(built: &Built, work: &Path, out: &Path) -> Result<PathBuf> {
    let (root, spec) = (work.join("root"), work.join("utpx.spec"));
    let layout = Layout { library: "lib64", zsh: "site-functions", has_unit: true };
    lay_out(built, &layout, &root.join("usr"))?;
    let files = output(Command::new("find").arg(&root).args(["-type", "f", "-printf", "/%P\n"]))?;
    let directories = ["", "/docs", "/deploy"].map(|it| format!("%dir /usr/share/doc/utpx{it}\n"));
    let text = format!(
        "Name: utpx\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: {}\n\
         AutoReqProv: no\nRequires: libc.so.6(GLIBC_{GLIBC})(64bit), libgcc_s.so.1()(64bit)\n\
         %description\n{DESCRIPTION}\n%post\n{AFTER_INSTALLING}\n\
         %preun\n[ \"$1\" = 0 ] || exit 0\n{BEFORE_REMOVING}\n\
         %files\n%defattr(-,root,root)\n{}{files}",
        env!("CARGO_PKG_LICENSE"),
        directories.concat()
    );
    fs::write(&spec, text)?;
    let name = format!("utpx-{VERSION}-1.x86_64.rpm");
    let mut pack = Command::new("rpmbuild");
    pack.args(["--quiet", "-bb", "--target", "x86_64", "--buildroot"]).arg(root).arg(spec);
    for definition in [
        &format!("_topdir {}", work.display()),
        &format!("_dbpath {}/database", work.display()),
        &format!("_rpmdir {}", out.display()),
        &format!("_build_name_fmt {name}"),
        "_buildhost localhost",
        "_binary_payload w6.xzdio",
        "_build_id_links none",
    ] {
        pack.args(["--define", definition]);
    }
    output(&mut pack)?;
    Ok(out.join(name))
}

fn tarball(built: &Built, work: &Path, out: &Path) -> Result<PathBuf> {
    let name = format!("utpx-{VERSION}-x86_64-linux");
    let layout = Layout { library: "lib", zsh: "site-functions", has_unit: false };
    lay_out(built, &layout, &work.join(&name))?;
    let package = out.join(format!("{name}.tar.gz"));
    let mut pack = Command::new("tar");
    pack.args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    shell::run(pack.arg("--file").arg(&package).arg(name).current_dir(work))?;
    Ok(package)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The real command would take long to compress.
    fn stand_in(directory: &Path) -> Built {
        let (draft, command) = (directory.join("draft"), directory.join("command"));
        fs::write(&draft, format!("#!/bin/sh\nexec '{}' \"$@\"\n", e2e::tracer().display()))
            .unwrap();
        e2e::install(&draft, &command, "755");
        Built { command, agent: draft }
    }

    fn assert_has(make: Format, lister: &[&str], files: &[&str]) {
        let [work, out] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let package = make(&stand_in(out.path()), work.path(), out.path()).unwrap();
        let listing = output(Command::new(lister[0]).args(&lister[1..]).arg(package)).unwrap();
        let common = [
            ("-rwxr-xr-x", "/bin/utpx-trace"),
            ("-rw-r--r--", "/include/utpx.h"),
            ("-rw-r--r--", "/share/man/man1/utpx-trace.1.gz"),
            ("-rw-r--r--", "/share/man/man1/utpx-trace-run.1.gz"),
            ("-rw-r--r--", "/share/bash-completion/completions/utpx-trace"),
            ("-rw-r--r--", "/share/doc/utpx/docs/usage.md"),
        ];
        for (mode, file) in common.into_iter().chain(files.iter().map(|file| ("-rw", *file))) {
            let mut lines = listing.lines();
            assert!(
                lines.any(|it| it.starts_with(mode) && it.ends_with(file)),
                "{file}: {listing}"
            );
        }
    }

    const UNIT: &str = "/usr/lib/systemd/system/utpx.service";

    #[test]
    fn the_deb_has_every_part() {
        assert_has(deb, &["dpkg-deb", "--contents"], &["/usr/lib/libutpx.so", UNIT]);
    }

    #[test]
    fn the_rpm_has_every_part() {
        crate::system::RPM.require().unwrap();
        assert_has(rpm, &["rpm", "-qlvp"], &["/usr/lib64/libutpx.so", UNIT]);
    }

    #[test]
    fn the_tarball_has_every_part_in_one_directory() {
        assert_has(tarball, &["tar", "-tvf"], &["-x86_64-linux/lib/libutpx.so"]);
    }
}
