//! The end-to-end tests on an old kernel: all of them for `cargo xtask vm`, and those of
//! `tests/e2e/old-kernel.list` for `cargo xtask test`.

mod machine;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::machine::Machine;
use crate::{shell, test};

const LIST: &str = include_str!("../../../tests/e2e/old-kernel.list");
/// Without KVM, the tests' time limits are this many times as long.
const PATIENCE: u32 = 10;
/// The tests' own variables, which reach them in the machine too.
const PASSED_ON: [&str; 2] = ["E2E_", "MODEL_"];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests that match one of these: SUITE/NAME has each of its words
    filters: Vec<String>,
    /// A directory with one of Debian's kernel packages, unpacked, in place of Linux 6.1
    #[arg(long, value_name = "DIRECTORY")]
    kernel: Option<PathBuf>,
}

pub fn run(Options { filters, kernel }: Options) -> Result<()> {
    let machine = test::prepare(kernel.as_deref())??;
    let mut tests = all_tests()?;
    tests.retain(|test| filters.is_empty() || filters.iter().any(|it| test.matches(it)));
    ensure!(!tests.is_empty(), "no end-to-end test matches {filters:?}");
    compile_programs(&tests);
    run_tests(&machine, &tests, None)
}

/// A test compiles its own programs, which takes minutes in the machine. So it runs here first.
fn compile_programs(tests: &[Test]) {
    eprintln!("xtask: running {} end-to-end tests here, to compile their programs", tests.len());
    for suite in tests.chunk_by(|a, b| a.suite == b.suite) {
        let names = suite.iter().map(|test| &test.name);
        shell::succeeds(Command::new(&suite[0].binary).arg("--exact").args(names));
    }
}

/// Runs the listed tests whose names contain `filter`, which have compiled into `programs`.
pub fn run_listed(machine: &Machine, filter: &str, programs: &Path) -> Result<()> {
    let mut tests = all_tests()?;
    let lines: Vec<_> = LIST.lines().filter(|it| !it.is_empty() && !it.starts_with('#')).collect();
    for line in &lines {
        ensure!(tests.iter().any(|it| it.matches(line)), "old-kernel.list: no test is `{line}`");
    }
    let place = |test: &Test| lines.iter().position(|line| test.matches(line));
    tests.retain(|test| test.name.contains(filter) && place(test).is_some());
    tests.sort_by_key(place);
    if tests.is_empty() { Ok(()) } else { run_tests(machine, &tests, Some(programs)) }
}

struct Test {
    /// The file or directory in `tests/e2e/tests`.
    suite: String,
    binary: PathBuf,
    name: String,
}

impl Test {
    fn matches(&self, line: &str) -> bool {
        let whole = format!("{}/{}", self.suite, self.name);
        line.split_whitespace().all(|word| whole.contains(word))
    }
}

fn all_tests() -> Result<Vec<Test>> {
    let mut build = shell::cargo();
    build.args(["test", "--quiet", "--workspace", "--no-run", "--message-format=json"]);
    let directory = e2e::workspace().join("tests/e2e/tests");
    let mut tests = Vec::new();
    for line in shell::output(&mut build)?.lines() {
        let message: Value = serde_json::from_str(line).context("Cargo printed no JSON")?;
        let [binary, suite, source] =
            [&message["executable"], &message["target"]["name"], &message["target"]["src_path"]];
        if let (Some(binary), Some(suite)) = (binary.as_str(), suite.as_str())
            && source.as_str().is_some_and(|source| Path::new(source).starts_with(&directory))
        {
            let listing = shell::output(Command::new(binary).arg("--list"))?;
            let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
            let test =
                |name: &str| Test { suite: suite.into(), binary: binary.into(), name: name.into() };
            tests.extend(names.map(test));
        }
    }
    tests.sort_by(|a, b| a.suite.cmp(&b.suite));
    Ok(tests)
}

fn run_tests(machine: &Machine, tests: &[Test], programs: Option<&Path>) -> Result<()> {
    let mut script = String::from("echo \"Linux $(uname -r)\"\n");
    // Each trace would probe the system's HIP runtime too, and probes are slow to come out.
    script += "rm -f /etc/ld.so.cache\n";
    let own = [
        ("TMPDIR", "/run/tmp".into()),
        ("HOME", "/run/tmp".into()),
        (e2e::PATIENCE, PATIENCE.to_string()),
        (rocm::CACHE_VARIABLE, rocm::cache_dir()?.display().to_string()),
    ];
    let programs = programs.map(|directory| (e2e::PROGRAMS_DIR, directory.display().to_string()));
    let own = own.into_iter().chain(programs);
    let inherited = std::env::vars().filter(|(name, _)| {
        ["PATH", "CI"].contains(&name.as_str()) || PASSED_ON.iter().any(|it| name.starts_with(it))
    });
    for (name, value) in own.map(|(name, value)| (name.into(), value)).chain(inherited) {
        writeln!(script, "export {}", quoted(&format!("{name}={value}")))?;
    }
    // Suites overlap, since the tracer's tests mostly wait and the agent's compute.
    let (jobs, one_test) = (machine::cores() + 1, quoted(include_str!("one_test.sh")));
    writeln!(script, "xargs -d '\\n' -n 3 -P {jobs} sh -c {one_test} sh <<'END'")?;
    for Test { suite, binary, name } in tests {
        writeln!(script, "{}\n{suite}\n{name}", binary.display())?;
    }
    eprintln!("xtask: running {} end-to-end tests in QEMU", tests.len());
    let limit = Duration::from_secs(900 + 30 * tests.len() as u64);
    machine.run(&(script + "END"), limit).context("the tests in QEMU")
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
