//! The end-to-end tests that exist, and the variables that configure them.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use e2e::TestList;
use serde_json::Value;

use crate::shell;

pub struct Test {
    /// The file or directory in `tests/e2e/tests`.
    pub suite: String,
    pub binary: PathBuf,
    pub name: String,
}

impl Test {
    pub fn matches(&self, pattern: &str) -> bool {
        e2e::pattern_selects(pattern, &self.suite, &self.name)
    }
}

/// Builds every suite, and lists the tests of this run's sample.
pub fn all_tests() -> Result<Vec<Test>> {
    let mut build = shell::cargo();
    build.args(["test", "--quiet", "--workspace", "--no-run"]);
    build.arg("--message-format=json-render-diagnostics");
    let directory = e2e::workspace().join("tests/e2e/tests");
    let mut tests = Vec::new();
    for line in shell::output(&mut build)?.lines() {
        let message: Value = serde_json::from_str(line).context("Cargo printed no JSON")?;
        let [binary, suite, source] =
            [&message["executable"], &message["target"]["name"], &message["target"]["src_path"]];
        if let (Some(binary), Some(suite)) = (binary.as_str(), suite.as_str())
            && source.as_str().is_some_and(|source| PathBuf::from(source).starts_with(&directory))
        {
            let listing = shell::output(Command::new(binary).arg("--list").envs(settings()?))?;
            let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
            let test =
                |name: &str| Test { suite: suite.into(), binary: binary.into(), name: name.into() };
            tests.extend(names.map(test));
        }
    }
    tests.sort_by(|a, b| a.suite.cmp(&b.suite));
    Ok(tests)
}

/// Fails if a pattern selects nothing, as after a test is renamed.
pub fn check_lists(tests: &[Test]) -> Result<()> {
    for list in [TestList::QUICK, TestList::OLD_KERNEL] {
        for pattern in list.patterns() {
            let is_used = tests.iter().any(|test| test.matches(pattern));
            ensure!(is_used, "tests/e2e/{}: no test matches `{pattern}`", list.file);
        }
    }
    Ok(())
}

/// The variables that every part of a run gets, even through sudo or in the virtual machine. They
/// include the one seed of the run.
pub fn settings() -> Result<Vec<(String, String)>> {
    let is_setting =
        |name: &str| name == "CI" || name.starts_with("E2E_") || name.starts_with("MODEL_");
    let inherited = env::vars().filter(|(name, _)| is_setting(name));
    let own = [
        (e2e::SEED.into(), e2e::seed().to_string()),
        (rocm::CACHE_VARIABLE.into(), rocm::cache_dir()?.display().to_string()),
    ];
    Ok(inherited.chain(own).collect())
}
