//! Each page's `sh` blocks run as one script, in namespaces of their own.

use std::os::unix::fs::symlink;

use e2e::{Program, Run, compile, install, tracer, workspace};

use crate::pages;

const PRELUDE: &str = include_str!("prelude.sh");

fn script_of(page: &str) -> String {
    page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

#[e2e::test(root)]
fn every_command_in_a_shell_block_succeeds() {
    let scripts: Vec<_> = pages().iter().map(|page| script_of(&page.text)).collect();
    let started = scripts.iter().filter(|script| !script.is_empty()).map(|script| {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        install(&compile("sample.c"), &path("program"), "755");
        install(&Program::on_shim("phases.cpp").build().unwrap(), &path("job"), "755");
        install(&e2e::simulator(), &path("libcuda.so.1"), "755");
        symlink(workspace().join("deploy"), path("deploy")).unwrap();
        let run = Run::new("unshare")
            .args(["--pid", "--fork", "--kill-child", "--mount-proc", "--net", "bash", "-c"])
            .args([format!("{PRELUDE}\nset -x\n{script}").into(), tracer()])
            .env("LD_LIBRARY_PATH", directory.path())
            .with(|it| {
                _ = it.current_dir(&directory).env_remove("SUDO_UID").env_remove("SUDO_GID")
            });
        (run.spawn(), directory)
    });
    let started: Vec<_> = started.collect();
    assert!(started.len() >= 2, "the README and the page on usage have commands");
    for (script, _directory) in started {
        let outcome = script.finish();
        assert!(outcome.assert_success().agent.get("mirrored") > 0, "{outcome}");
    }
}
