//! The command away from its build directory, with an agent installed or only its own copy.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use e2e::{Program, Run, compile, install};
use tempfile::TempDir;

e2e::main!();

const NOBODY: u32 = 65534;

/// A prefix that has only `bin/utpx-trace`, as `cargo install` leaves it.
struct Prefix(TempDir);

impl Prefix {
    fn named(name: &str) -> Self {
        let directory = tempfile::Builder::new().prefix(name).tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let prefix = Self(directory);
        install(&e2e::tracer(), &prefix.path("bin/utpx-trace"), "755");
        prefix
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn command(&self, words: &str) -> Run {
        let run = Run::new(self.path("bin/utpx-trace")).args(words.split(' '));
        run.env("UTPX_CACHE_DIR", self.path("cache"))
    }

    fn agent_path(&self) -> PathBuf {
        self.command("agent-path").finish().assert_success().stdout.trim_end().into()
    }
}

#[e2e::test]
fn the_command_alone_runs_a_program_under_the_agent() {
    let prefix = Prefix::named("alone");
    let outcome = prefix.command("run --").arg(compile("sample.c")).finish();
    assert_eq!(outcome.assert_success().agent.get("mirrored"), 3);

    let agent = prefix.agent_path();
    assert!(agent.starts_with(prefix.path("cache")), "{}", agent.display());
    assert_eq!(fs::metadata(&agent).unwrap().mode() & 0o222, 0);
    let outcome = Run::new(compile("sample.c")).env("LD_PRELOAD", agent).finish();
    assert_eq!(outcome.assert_success().agent.get("mirrored"), 3);
}

#[e2e::test(root)]
fn the_command_alone_injects_and_unpacks_nothing() {
    let prefix = Prefix::named("injector");
    let mut program = Run::new(Program::on_shim("phases.cpp").build().unwrap()).spawn();
    program.send_line("");
    program.wait_for("phase 1 is right");
    let inject = format!("inject --pid {} --stats-file /proc/self/cwd/agent.jsonl", program.pid());
    prefix.command(&inject).finish().assert_success();
    program.send_line("");
    assert_eq!(program.finish().assert_success().agent.get("mirrored"), 1);
    assert!(!prefix.path("cache").exists());
}

#[e2e::test]
fn an_ordinary_user_s_copy_goes_home_or_else_to_the_temporary_directory() {
    let script = r#"mkdir -m 700 ../"$0" && cd ../"$0" && mkdir home tmp && trap 'rm -r "$PWD"' EXIT
        unset XDG_CACHE_HOME
        for home in "$PWD/home" /nonexistent; do
            HOME=$home TMPDIR=$PWD/tmp "$OLDPWD/utpx-trace" agent-path
        done"#;
    let shell = Run::unprivileged(Path::new("/bin/sh")).beside(&e2e::tracer()).args(["-c", script]);
    let outcome = shell.arg(format!("utpx-user-{}", std::process::id())).finish();
    let paths: Vec<_> = outcome.assert_success().stdout.lines().collect();
    assert!(paths[0].contains("/home/.cache/utpx/agent-"), "{outcome}");
    assert!(paths[1].contains("/tmp/utpx-") && paths[1].ends_with("/libutpx.so"), "{outcome}");
}

#[e2e::test(root)]
fn a_noexec_mount_is_named_and_the_command_does_not_start() {
    let prefix = Prefix::named("noexec");
    let on_noexec = |directory: &str, script: &str| {
        let mount = format!("mkdir {directory} && mount -t tmpfs -o noexec none {directory}");
        let script = format!("{mount} && {script} bin/utpx-trace run -- echo started");
        let run = Run::new("unshare").args(["--mount", "sh", "-c", &script]).arg(e2e::agent());
        run.with(|command| _ = command.current_dir(&prefix.0)).finish()
    };
    on_noexec("cache", "UTPX_CACHE_DIR=cache").assert_refused(125, ["noexec", "UTPX_CACHE_DIR"]);
    on_noexec("lib", r#"cp "$0" lib &&"#).assert_refused(125, ["noexec", "UTPX_AGENT"]);
}

#[e2e::test]
fn an_installed_agent_comes_before_the_command_s_own() {
    let prefix = Prefix::named("packaged");
    for name in ["lib64/libutpx.so", "lib/libutpx.so", "bin/libutpx.so"] {
        install(&e2e::agent(), &prefix.path(name), "644");
        assert_eq!(prefix.agent_path(), prefix.path(name));
    }
    assert!(!prefix.path("cache").exists());
}

#[e2e::test(root)]
fn an_agent_that_another_user_owns_is_ignored() {
    let prefix = Prefix::named("shared");
    let (directory, planted) = (prefix.path("lib"), prefix.path("lib/libutpx.so"));
    install(&e2e::agent(), &planted, "644");
    for theirs in [&directory, &planted] {
        chown(theirs, Some(NOBODY), None).unwrap();
        assert!(prefix.agent_path().starts_with(prefix.path("cache")));
        chown(theirs, Some(0), None).unwrap();
    }
    // As after `sudo "$(which utpx-trace)"`, with a tarball of one's own.
    for theirs in [&directory, &planted, &prefix.path("bin/utpx-trace")] {
        chown(theirs, Some(NOBODY), None).unwrap();
    }
    assert_eq!(prefix.agent_path(), planted);
}

#[e2e::test]
fn the_umask_does_not_hide_the_copy_and_a_limit_on_files_is_named() {
    let prefix = Prefix::named("limits");
    let after = |setting: &str| {
        let shell = Run::new("sh").args(["-c", &format!(r#"{setting}; exec "$0" agent-path"#)]);
        shell
            .arg(prefix.path("bin/utpx-trace"))
            .env("UTPX_CACHE_DIR", prefix.path("cache"))
            .finish()
    };
    after("ulimit -f 100").assert_refused(125, ["cannot unpack", "ulimit -f"]);
    let agent = PathBuf::from(after("umask 077").assert_success().stdout.trim_end());
    let modes = agent.ancestors().take(3).map(|it| fs::metadata(it).unwrap().mode() & 0o777);
    assert_eq!(modes.collect::<Vec<_>>(), [0o444, 0o755, 0o755]);
}

#[e2e::test]
fn the_agent_s_path_may_have_a_space_but_not_a_colon() {
    let maps = |name| Prefix::named(name).command("run cat /proc/self/maps").finish();
    let spaced = maps("my tools");
    let mut lines = spaced.assert_success().stdout.lines();
    assert!(lines.any(|it| it.contains("my tools") && it.ends_with("/libutpx.so")), "{spaced}");
    assert!(Prefix::named("my tools").command("agent-path").finish().stderr.contains("a space"));
    maps("a:b").assert_refused(125, ["cannot preload", "colons"]);
}
