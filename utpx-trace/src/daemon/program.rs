//! What makes two processes runs of the same program.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::discover::address_space::without_deleted;
use crate::discover::procfs::{self, Variables};
use crate::discover::{Environment, cgroup};
use crate::text;

/// A job sets this to 0 to be left alone.
pub const OPT_OUT: &str = "UTPX_INJECT";

/// Each is a file's name, less any version.
const INTERPRETERS: &[&str] = &[
    "python",
    "pypy",
    "julia",
    "R",
    "Rscript",
    "perl",
    "ruby",
    "node",
    "lua",
    "luajit",
    "java",
    "octave",
    "octave-cli",
    "tclsh",
    "ld-linux-x86-64.so",
];
/// Their options that are followed by a value, which is not the script.
const WITH_VALUE: &[&str] = &[
    "-W",
    "-X",
    "-I",
    "-t",
    "-p",
    "-J",
    "--threads",
    "--procs",
    "-cp",
    "-classpath",
    "--library-path",
];
const MAX_SCRIPT_LEN: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub uid: u32,
    pub build_id: String,
    /// For an interpreter: a path as plain text, `-m` and a module, or empty if it runs neither.
    pub script: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    #[serde(flatten)]
    pub key: Key,
    /// As plain text.
    pub executable: String,
}

/// A process, and all that a decision about it rests on besides its verdict.
#[derive(Clone)]
pub struct Candidate {
    pub pid: u32,
    pub program: Program,
    pub cgroup: Vec<u8>,
    pub opts_out: bool,
    pub environment: Environment,
}

impl Candidate {
    /// `executable` is a link to its file. `None` if the process is gone.
    pub fn read(
        pid: u32,
        executable: &Path,
        build_id: String,
        arguments: &[&[u8]],
        variables: &Variables,
    ) -> Option<Self> {
        let executable = fs::read_link(executable).ok()?;
        let executable = without_deleted(&executable);
        let script = match is_interpreter(executable) {
            true => {
                Some(script(executable, arguments, &fs::read_link(procfs::path(pid, "cwd")).ok()?))
            }
            false => None,
        };
        let key = Key { uid: procfs::user(pid)?, build_id, script };
        let cgroups = fs::read(procfs::path(pid, "cgroup")).ok()?;
        Some(Self {
            pid,
            program: Program { key, executable: text::plain(executable.as_os_str().as_bytes()) },
            cgroup: cgroup::unified(&cgroups).unwrap_or_default().into(),
            opts_out: opts_out(variables),
            environment: Environment::of(variables),
        })
    }
}

impl Program {
    /// An interpreter that was given its code in some other way could be running anything next time.
    pub fn is_recognisable(&self) -> bool {
        self.key.script.as_ref().is_none_or(|script| !script.is_empty())
    }
}

/// Any value but a clear yes is a no.
pub fn opts_out(variables: &Variables) -> bool {
    let is_yes = |value: &[u8]| {
        ["1", "yes", "on", "true"].iter().any(|it| value.eq_ignore_ascii_case(it.as_bytes()))
    };
    variables.get(OPT_OUT).is_some_and(|value| !is_yes(value))
}

fn is_interpreter(executable: &Path) -> bool {
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("python")
        || INTERPRETERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
}

fn script(executable: &Path, arguments: &[&[u8]], folder: &Path) -> String {
    let is_python = executable.file_name().is_some_and(|name| name.as_bytes().starts_with(b"py"));
    let mut words =
        arguments.iter().skip(1).copied().take_while(|word| word.len() <= MAX_SCRIPT_LEN);
    while let Some(word) = words.next() {
        // Python's `-I` takes no value.
        let takes_value =
            WITH_VALUE.iter().any(|it| it.as_bytes() == word) && !(is_python && word == b"-I");
        let path = match word {
            b"-c" | b"-e" | b"-" => break,
            b"-m" => {
                return words
                    .next()
                    .map(|name| format!("-m {}", text::plain(name)))
                    .unwrap_or_default();
            }
            _ if takes_value => {
                words.next();
                continue;
            }
            _ if word.starts_with(b"--file=") => &word[7..],
            _ if word.starts_with(b"-") => continue,
            _ => word,
        };
        let path: PathBuf = folder.join(OsStr::from_bytes(path)).components().collect();
        return text::plain(path.as_os_str().as_bytes());
    }
    String::new()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreters_script_is_found_behind_its_options() {
        for (command, expected) in [
            ("python3.11 -u -X dev -I ./train.py --epochs 3", "/work/train.py"),
            ("python /opt/a.py", "/opt/a.py"),
            ("python -m solver.main a.py", "-m solver.main"),
            ("julia -t 8 --project=. run.jl", "/work/run.jl"),
            ("R --no-echo --file=fit.R", "/work/fit.R"),
            ("python -c print(1) a.py", ""),
            ("python", ""),
        ] {
            let words: Vec<_> = command.split(' ').map(str::as_bytes).collect();
            let executable = Path::new("/usr/bin").join(command.split(' ').next().unwrap());
            assert!(is_interpreter(&executable), "{command}");
            assert_eq!(script(&executable, &words, Path::new("/work")), expected);
        }
        assert!(!is_interpreter(Path::new("/opt/python/bin/solver")));
    }

    #[test]
    fn only_a_clear_yes_is_no_opting_out() {
        let opts_out = |block: &[u8]| opts_out(&Variables(block.into()));
        assert!(opts_out(b"UTPX_INJECT=0\0") && opts_out(b"A=1\0UTPX_INJECT=never\0"));
        assert!(!opts_out(b"UTPX_INJECT=Yes\0") && !opts_out(b"UTPX_INJECT=\0") && !opts_out(b""));
    }
}
