//! The end-to-end tests on an old kernel: all of them for `cargo xtask vm`, and those of
//! `tests/e2e/old-kernel.list` for `cargo xtask test`.

mod machine;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::TestList;

pub use self::machine::Machine;
use crate::suites::{self, Test};
use crate::{shell, test};

/// Without KVM, the tests' time limits are this many times as long.
const PATIENCE: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests that match one of these: SUITE/NAME has each of its words
    filters: Vec<String>,
    /// A directory with one of Debian's kernel packages, unpacked, in place of Linux 6.1
    #[arg(long, value_name = "DIRECTORY")]
    kernel: Option<PathBuf>,
}

pub fn run(Options { filters, kernel }: Options) -> Result<()> {
    let machine = test::prepare(|| Machine::prepare(kernel.as_deref()))??;
    let mut tests = suites::all_tests()?;
    tests.retain(|test| filters.is_empty() || filters.iter().any(|it| test.matches(it)));
    ensure!(!tests.is_empty(), "no end-to-end test matches {filters:?}");
    compile_programs(&tests)?;
    run_tests(&machine, &tests, None)
}

/// A test compiles its own programs, which takes minutes in the machine. So it runs here first.
fn compile_programs(tests: &[Test]) -> Result<()> {
    eprintln!("xtask: running {} end-to-end tests here, to compile their programs", tests.len());
    for suite in tests.chunk_by(|a, b| a.suite == b.suite) {
        let names = suite.iter().map(|test| &test.name);
        shell::succeeds(
            Command::new(&suite[0].binary).arg("--exact").args(names).envs(suites::settings()?),
        );
    }
    Ok(())
}

/// Runs those of `tests` that are listed and whose names contain `filter`. They have already
/// compiled into `programs`.
pub fn run_listed(
    machine: &Machine,
    mut tests: Vec<Test>,
    filter: &str,
    programs: &Path,
) -> Result<()> {
    let position = |test: &Test| TestList::OLD_KERNEL.position(&test.suite, &test.name);
    tests.retain(|test| test.name.contains(filter) && position(test).is_some());
    tests.sort_by_key(position);
    if tests.is_empty() { Ok(()) } else { run_tests(machine, &tests, Some(programs)) }
}

fn run_tests(machine: &Machine, tests: &[Test], programs: Option<&Path>) -> Result<()> {
    let mut script = String::from("echo \"Linux $(uname -r)\"\n");
    // Each trace would probe the system's HIP runtime too, and probes are slow to detach.
    script += "rm -f /etc/ld.so.cache\n";
    let own = [
        ("TMPDIR", "/run/tmp".into()),
        ("HOME", "/run/tmp".into()),
        (e2e::PATIENCE, PATIENCE.to_string()),
        ("PATH", std::env::var("PATH")?),
    ];
    let programs = programs.map(|directory| (e2e::PROGRAMS_DIR, directory.display().to_string()));
    let own = own.into_iter().chain(programs);
    for (name, value) in own.map(|(name, value)| (name.into(), value)).chain(suites::settings()?) {
        writeln!(script, "export {}", quoted(&format!("{name}={value}")))?;
    }
    // Suites overlap, since the tracer's tests mostly wait and the agent's compute.
    let (jobs, one_test) = (machine::cores() + 1, quoted(include_str!("one_test.sh")));
    writeln!(script, "xargs -d '\\n' -n 3 -P {jobs} sh -c {one_test} sh <<'END'")?;
    for Test { suite, binary, name } in tests {
        writeln!(script, "{}\n{suite}\n{name}", binary.display())?;
    }
    let (count, seed) = (tests.len(), e2e::seed());
    eprintln!("xtask: running {count} end-to-end tests in QEMU, with {}={seed}", e2e::SEED);
    let limit = Duration::from_secs(900 + 30 * count as u64);
    machine.run(&(script + "END"), limit).context("the tests in QEMU")
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
