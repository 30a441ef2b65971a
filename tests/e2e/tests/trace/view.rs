//! The live view, in a real terminal.

use std::process::Command;

use e2e::{Cgroup, eventually};

use crate::workdir::Workdir;

/// A tmux server of its own, with a shell in its one window.
struct Tmux<'a>(&'a Workdir);

impl Tmux<'_> {
    fn run(&self, words: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        tmux.arg("-S").arg(self.0.path("socket")).args(["-f", "/dev/null", "-u"]).args(words);
        let output = tmux
            .env_remove("TMUX")
            .env_remove("SUDO_UID")
            .current_dir(self.0.path(""))
            .output()
            .unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Presses the keys, and waits for a screen with all of `parts`.
    #[track_caller]
    fn press(&self, keys: &[&str], parts: &[&str]) -> String {
        self.run(&[&["send-keys"], keys].concat());
        let mut screen = String::new();
        let shows = |screen: &str| parts.iter().all(|part| screen.contains(part));
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually(|| {
                screen = self.run(&["capture-pane", "-p"]);
                shows(&screen)
            });
        }));
        assert!(waited.is_ok(), "{parts:?} never showed on:\n{screen}");
        screen
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[e2e::test(root)]
fn the_view_lists_processes_opens_one_and_restores_the_terminal() {
    let cgroup = Cgroup::new();
    e2e::require_packages("tmux", "tmux -V");
    let workdir = Workdir::with_behaviours();
    let tmux = Tmux(&workdir);
    tmux.run(&["new-session", "-d", "-x", "140", "-y", "40", "env PS1='prompt$ ' sh"]);
    let (tracer, directory) = (e2e::tracer(), cgroup.path());
    let library = workdir.path("");
    let command = format!(
        "LD_LIBRARY_PATH={} {} --interval 200ms --cgroup {}",
        library.display(),
        tracer.display(),
        directory.display()
    );
    tmux.press(&[&command, "Enter"], &["No process has loaded a GPU library yet"]);

    let start = |program: &str, words: &[&str]| {
        workdir.run("sh").args(cgroup.entering("slurm/job_17", program)).args(words).spawn()
    };
    let (busy, mut holder) =
        (start("./behaviours", &["busy"]), start("./behaviours", &["hold", "500"]));
    start("./workload", &["names"]).finish().assert_success();
    let list = tmux.press(
        &[],
        &["2 running, 1 exited", "500.0 MiB", "allocation in loop", r"x\x1b[H\x0a\xfe"],
    );
    let first: Vec<_> = list.lines().nth(2).unwrap().split_whitespace().collect();
    assert_eq!(first[..3], [&busy.pid().to_string(), "root", "behaviours"], "{list}");
    assert!(first[4].parse::<u32>().unwrap() > 0 && first.contains(&"ok"), "{list}");

    let heading = format!("pid {} (behaviours), still running, job 17", busy.pid());
    tmux.press(&["Enter"], &[&heading, "tick()", "host to device", "finding: memory is allocated"]);
    tmux.press(&["3"], &["tiny: "]);
    tmux.press(
        &["Tab"],
        &[
            "outstanding now",
            "3.0 MiB of device memory on device 0 in 1 allocation",
            "largest live",
        ],
    );
    tmux.press(&["Escape"], &["VERDICT"]);
    tmux.press(&["Down", "Down", "2"], &[r#"a"b\x0a\x1b[2J\xff"#, "add<float>(float*)"]);

    holder.send_line("");
    tmux.press(&[], &["failed to get 1.0 TiB", "500.0 MiB of device memory"]);
    for (width, height) in [("3", "2"), ("80", "24")] {
        tmux.run(&["resize-window", "-x", width, "-y", height]);
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    tmux.press(&["Escape", "", "BSpace"], &["VERDICT"]);
    tmux.press(&["C-c"], &["verdict: ok", "\nprompt$"]);
    tmux.press(&["echo status $? back", "Enter"], &["echo status $? back", "status 0 back"]);

    // A terminal that closes still leaves the report.
    tmux.press(&[&format!("clear; {command} -o last.txt"), "Enter"], &["VERDICT"]);
    tmux.run(&["kill-server"]);
    eventually(|| std::fs::read_to_string(workdir.path("last.txt")).unwrap().contains("verdict: "));
}
