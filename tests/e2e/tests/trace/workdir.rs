//! A directory with its own copy of the simulator, so that one test's probes fire in no other's.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use e2e::{Outcome, Program, Run, Running};
use serde_json::Value;
use tempfile::TempDir;

pub const NOBODY: &str = "65534";
/// A driver that does nothing, at a path that the tracer cannot predict.
pub const FAKE_DRIVER: &str = "odd place/libcuda.so.9.9";

pub struct Workdir(TempDir);

impl Workdir {
    /// Commands start in the directory, which has `./workload` and `libcuda.so.1`.
    pub fn new() -> Self {
        let workdir = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(&workdir.0, Permissions::from_mode(0o777)).unwrap();
        workdir.install(&e2e::simulator(), "libcuda.so.1");
        workdir.install(&e2e::compile("trace/workload.c"), "workload");
        workdir
    }

    /// Also has [`FAKE_DRIVER`], and `./loader` and `./storm`, which load it.
    pub fn with_fake_driver() -> Self {
        let workdir = Self::new();
        let library = Program::new("trace/stand_in.c").library().flag("-O0");
        workdir.install(&library.build().unwrap(), FAKE_DRIVER);
        workdir.install(&e2e::compile("trace/loader.c"), "loader");
        workdir.install(&e2e::compile("trace/storm.c"), "storm");
        workdir
    }

    /// Also has `./behaviours`, with debugging information and without frame pointers.
    pub fn with_behaviours() -> Self {
        let workdir = Self::new();
        let program = Program::new("trace/behaviours.c").flag("-g").flag("-fomit-frame-pointer");
        workdir.install(&program.build().unwrap(), "behaviours");
        workdir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn install(&self, file: &Path, name: &str) {
        e2e::install(file, &self.path(name), "755");
    }

    /// Installs a program, and in the simulator's place the driver that `-DDRIVER` makes of its source.
    pub fn install_with_driver(&self, source: impl Fn() -> Program, name: &str) {
        let driver = source().library().flag("-DDRIVER").flag("-Wl,-soname,libcuda.so.1");
        let driver = driver.build().unwrap();
        self.install(&driver, "libcuda.so.1");
        self.install(&source().flag(driver.to_str().unwrap()).build().unwrap(), name);
    }

    pub fn run(&self, program: impl AsRef<OsStr>) -> Run {
        Run::new(program).env("LD_LIBRARY_PATH", self.0.path()).with(|command| {
            command.current_dir(&self.0).env_remove("SUDO_UID").env_remove("SUDO_GID");
        })
    }

    /// The tracer, set to leave its report for [`Self::report`].
    pub fn tracer(&self) -> Run {
        self.run(e2e::tracer()).args(["--format", "json", "--output", "report.json"])
    }

    /// The processes in the report.
    pub fn report(&self) -> Vec<Value> {
        let report = fs::read(self.path("report.json")).unwrap();
        let report: Value = serde_json::from_slice(&report).unwrap();
        assert_eq!(report["schema"], 1);
        report["processes"].as_array().unwrap().clone()
    }

    /// The only process in the report.
    pub fn process(&self) -> Value {
        let [process] = self.report().try_into().expect("the report has one process");
        process
    }

    /// Runs the tracer with these space-separated arguments, and expects success.
    pub fn trace(&self, words: &str) -> Outcome {
        let outcome = self.tracer().args(words.split(' ')).finish();
        outcome.assert_success();
        outcome
    }

    pub fn trace_script(&self, script: &str) -> Run {
        self.tracer().args(["--", "sh", "-c", script])
    }

    /// A workload that launches as many times as [`launch`] asks.
    pub fn serve(&self) -> Running {
        let mut server = self.run(self.path("workload")).arg("serve").spawn();
        server.wait_for("ready");
        server
    }
}

/// Each number can be used once with one server.
pub fn launch(server: &mut Running, times: u32) {
    server.send_line(&times.to_string());
    server.wait_for(&format!("made {times}\n"));
}

pub fn launches(processes: &[Value]) -> Vec<u64> {
    processes.iter().map(|process| process["launches"].as_u64().unwrap()).collect()
}

/// The process's calls, without their times.
pub fn untimed(process: &Value) -> Value {
    let mut calls = process["calls"].clone();
    for row in calls.as_object_mut().unwrap().values_mut() {
        row.as_object_mut().unwrap().remove("seconds");
    }
    calls
}

/// Each kernel's name, with its launches.
pub fn kernels(process: &Value) -> Vec<(&str, u64)> {
    let kernels = process["kernels"].as_array().unwrap().iter();
    kernels.map(|k| (k["name"].as_str().unwrap_or("?"), k["launches"].as_u64().unwrap())).collect()
}
