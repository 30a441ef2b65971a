//! The command line: its help, and the one line that each mistake gets.

use e2e::Run;

e2e::main!();

fn utpx_trace(words: &str) -> Run {
    let run = Run::new(e2e::tracer()).args(words.split_whitespace()).env("RUST_BACKTRACE", "1");
    run.with(|command| _ = command.env_remove("SUDO_UID"))
}

fn run(words: &str) -> Run {
    utpx_trace(&format!("run {words}"))
}

#[track_caller]
fn assert_refused(run: Run, status: i32, phrases: [&str; 2]) {
    run.finish().assert_refused(status, phrases);
}

#[e2e::test]
fn the_short_help_fits_a_screen() {
    let outcome = utpx_trace("-h").finish();
    let help = &outcome.assert_success().stdout;
    assert!(help.contains("--pid PID") && help.lines().count() < 45, "{outcome}");
}

#[e2e::test]
fn a_mistake_in_the_arguments_gets_one_line() {
    assert_refused(utpx_trace("--duration soon -- true"), 2, ["'soon'", "such as 10"]);
    assert_refused(utpx_trace("--duration -1 -- true"), 2, ["'-1'", "positive"]);
    assert_refused(utpx_trace("--format xml -- true"), 2, ["'xml'", "text, json"]);
    assert_refused(utpx_trace("--pid 0"), 2, ["--pid", "not in 1.."]);
    assert_refused(utpx_trace("--pid 1 -- true"), 2, ["--pid", "--help"]);
    assert_refused(utpx_trace("--pid 1 --cgroup /"), 2, ["--cgroup", "--help"]);
    assert_refused(utpx_trace("--events malloc -- true"), 2, ["'malloc'", "alloc,free,copy"]);
    assert_refused(utpx_trace("--buffer 1K -- true"), 2, ["'1K'", "64K to 1G"]);
    assert_refused(utpx_trace("--record same --output same -- true"), 2, ["same", "--output"]);
    assert_refused(Run::unprivileged(&e2e::tracer()).arg("--"), 2, ["no CMD", "--help"]);
    assert_refused(utpx_trace("./app"), 2, ["./app", "after `--`"]);
    assert_refused(utpx_trace("run"), 2, ["CMD", "--help"]);
}

#[e2e::test]
fn tracing_without_root_names_sudo() {
    let tracer = Run::unprivileged(&e2e::tracer()).args(["--", "true"]);
    assert_refused(tracer, 125, ["needs root", "sudo"]);
    assert_refused(Run::unprivileged(&e2e::tracer()), 125, ["needs root", "--help"]);
}

#[e2e::test(root)]
fn a_target_that_cannot_be_traced_gets_one_line() {
    assert_refused(utpx_trace("--pid 2147483647"), 125, ["no process has pid 2147483647", "pgrep"]);
    let idle = Run::new("cat").spawn();
    let no_gpu = utpx_trace(&format!("--pid {}", idle.pid()));
    assert_refused(
        no_gpu,
        125,
        ["has not loaded libcuda.so or libamdhip64.so", "sudo utpx-trace -- CMD"],
    );
    assert_refused(utpx_trace("--cgroup /no/such"), 125, ["/no/such", "/proc/PID/cgroup"]);
    assert_refused(utpx_trace("--record missing/file -- true"), 125, ["missing/file", "--record"]);
    assert_refused(utpx_trace("-- no-such-program"), 127, ["no-such-program", "full path"]);
    assert_refused(utpx_trace("-- /dev/null"), 126, ["/dev/null", "executable"]);
    let unwritable = utpx_trace("--output missing/report -- echo started");
    assert_refused(unwritable, 125, ["missing/report", "--output"]);
}

#[e2e::test]
fn run_refuses_a_bad_setting_from_a_flag_or_a_variable() {
    assert_refused(run("--mode turbo -- echo"), 2, [r#"--mode: unknown value "turbo""#, "MIRROR"]);
    assert_refused(run("-- echo").env("UTPX_FALLBACK", "x"), 2, ["UTPX_FALLBACK", "host or fail"]);
    assert_refused(run("--stats-file no/stats -- echo"), 125, ["no/stats", "--stats-file"]);
    assert_refused(run("-- echo").env("UTPX_AGENT", "none.so"), 125, ["UTPX_AGENT", "libutpx.so"]);
    assert_refused(run("-- no-such-program"), 127, ["no-such-program", "full path"]);
    assert_refused(run("-- /dev/null"), 126, ["/dev/null", "executable"]);
}

#[e2e::test]
fn run_refuses_an_agent_that_the_loader_would_skip() {
    for file in [e2e::workspace().join("Cargo.toml"), e2e::tracer()] {
        let run = utpx_trace("run -- echo").env("UTPX_AGENT", file);
        assert_refused(run, 125, ["shared object", "UTPX_AGENT"]);
    }
    let run = utpx_trace("run -- echo").env("UTPX_AGENT", e2e::simulator());
    assert_refused(run, 125, ["another library", "UTPX_AGENT"]);
}

#[e2e::test]
fn each_shell_s_completions_offer_the_verbs_that_the_help_lists() {
    for shell in ["bash", "zsh", "fish"] {
        let outcome = utpx_trace("completions").arg(shell).finish();
        let script = &outcome.assert_success().stdout;
        assert!(script.contains("agent-path") && !script.contains("man-pages"), "{shell}");
    }
    let script = r#"eval "$("$0" completions bash)"; COMP_WORDS=(utpx-trace run --fall) COMP_CWORD=2
        $(complete -p utpx-trace | sed 's/.*-F //') --fall run; echo $COMPREPLY"#;
    let outcome = Run::new("bash").args(["-c", script]).arg(e2e::tracer()).finish();
    assert_eq!(outcome.assert_success().stdout, "--fallback\n");
}

#[e2e::test]
fn the_man_page_has_each_form_and_describes_the_rarer_options_too() {
    let directory = tempfile::tempdir().unwrap();
    utpx_trace("man-pages").arg(directory.path()).finish().assert_success();
    let page = std::fs::read_to_string(directory.path().join("utpx-trace.1")).unwrap();
    for words in [r"\-\- CMD...", "Set no return probes", "UTPX_CACHE_DIR"] {
        assert!(page.contains(words), "{words}: {page}");
    }
}
