//! The `main` of each suite, on libtest-mimic.
//!
//! Rust's own runner can neither generate tests nor skip one at run time. Here a test that cannot
//! run is reported and counted as ignored, with its reason, and with `CI=true` it fails.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::{env, thread};

use clap::Parser;
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::sampling::{SEED, seed};
use crate::skip::{self, Skip};
use crate::test_list::{QUICK, TestList};

/// Defines a suite's `main`, which runs its `#[e2e::test]` functions and any [`Test`]s given here.
/// The suite needs `harness = false` in its `Cargo.toml`.
#[macro_export]
macro_rules! main {
    () => {
        $crate::main!(Vec::new());
    };
    ($generated:expr) => {
        fn main() -> std::process::ExitCode {
            $crate::runner::run(env!("CARGO_PKG_NAME"), env!("CARGO_CRATE_NAME"), $generated)
        }

        // Compiled only for Rust's own runner, which would report success without calling `main`.
        #[test]
        fn this_suite_has_its_own_runner() {
            panic!("give this suite `harness = false` in Cargo.toml");
        }
    };
}

/// What `#[e2e::test]` expands to.
#[doc(hidden)]
#[macro_export]
macro_rules! register {
    ($test:ident:) => {
        $crate::register!(@submit $test, "", false, $test);
    };
    ($test:ident: root) => {
        $crate::register!(@submit $test, "", true, $test);
    };
    ($test:ident: hip) => {
        $crate::register!(@each_stack $test, false);
    };
    ($test:ident: root, hip) => {
        $crate::register!(@each_stack $test, true);
    };
    ($test:ident: rocm7) => {
        $crate::register!(@submit $test, "::rocm7", false, || {
            $test($crate::Hip::require($crate::Runtime::Rocm7))
        });
    };
    (@each_stack $test:ident, $root:expr) => {
        $crate::register!(@submit $test, "::rocm5", $root, || {
            $test($crate::Hip::require($crate::Runtime::Rocm5))
        });
        $crate::register!(@submit $test, "::rocm6", $root, || {
            $test($crate::Hip::require($crate::Runtime::Rocm6))
        });
        $crate::register!(@submit $test, "::rocm7", $root, || {
            $test($crate::Hip::require($crate::Runtime::Rocm7))
        });
    };
    (@submit $test:ident, $suffix:expr, $root:expr, $body:expr) => {
        $crate::runner::submit! {
            $crate::runner::Registration {
                path: concat!(module_path!(), "::", stringify!($test), $suffix),
                needs_root: $root,
                body: $body,
            }
        }
    };
}

#[doc(hidden)]
pub use inventory::submit;

#[doc(hidden)]
pub struct Registration {
    /// Starts with the suite's name.
    pub path: &'static str,
    pub needs_root: bool,
    pub body: fn(),
}

inventory::collect!(Registration);

impl Registration {
    /// A test on ROCm 7 is not even listed unless that stack was asked for.
    fn exists(&self) -> bool {
        !self.path.ends_with("::rocm7") || rocm::Stack::Rocm7.is_tested()
    }
}

/// A test that a suite generates at run time. It fails by panicking.
pub struct Test {
    name: String,
    body: Box<dyn FnOnce() + Send>,
    is_sampled: bool,
}

impl Test {
    pub fn new(name: impl Into<String>, body: impl FnOnce() + Send + 'static) -> Self {
        Self { name: name.into(), body: Box::new(body), is_sampled: true }
    }

    /// A test outside this run's sample runs only when `--exact` names it.
    pub fn sampled(self, is_sampled: bool) -> Self {
        Self { is_sampled, ..self }
    }

    fn registered(registration: &'static Registration) -> Self {
        let (_suite, name) = registration.path.split_once("::").expect("a path has a crate");
        Self::new(name, || {
            if registration.needs_root {
                skip::require_root();
            }
            (registration.body)();
        })
    }

    fn run(self) -> Result<Completion, Failed> {
        let Self { name, body, .. } = self;
        // A thread for each test, as under Rust's own runner, so that none inherits thread state.
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            LAST_PANIC.set(Some(String::new()));
            match panic::catch_unwind(AssertUnwindSafe(body)).map_err(|it| it.downcast::<Skip>()) {
                Ok(()) => Ok(Completion::Completed),
                Err(Ok(skip)) => skip.conclude(&name).map(Completion::ignored_with),
                Err(Err(_)) => Err(LAST_PANIC.take().unwrap_or_default()),
            }
        })?;
        let result = thread.join().expect("the thread catches the test's panics");
        result.map_err(|message| format!("{message}\n{}", seed_note()).into())
    }
}

thread_local! {
    /// `Some` on a test's own thread, whose panic is shown with the failures at the end.
    static LAST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

fn capture_panic_messages() {
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        LAST_PANIC.with_borrow_mut(|last| {
            let Some(message) = last else { return default_hook(info) };
            *message = info.to_string();
            let backtrace = Backtrace::capture();
            if backtrace.status() == BacktraceStatus::Captured {
                *message += &format!("\n{backtrace}");
            }
        });
    }));
}

fn seed_note() -> String {
    format!("to repeat this run, set {SEED}={}", seed())
}

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
    /// A test runs if it matches any of the filters
    more_filters: Vec<String>,
}

#[doc(hidden)]
pub fn run(package: &str, suite: &str, mut tests: Vec<Test>) -> ExitCode {
    let CommandLine { mut arguments, mut more_filters } = CommandLine::parse();
    more_filters.extend(arguments.filter.take());
    let threads = env::var("RUST_TEST_THREADS").ok().and_then(|count| count.parse().ok());
    arguments.test_threads = arguments.test_threads.or(threads);

    let registered = inventory::iter::<Registration>.into_iter().filter(|it| it.exists());
    tests.extend(registered.map(Test::registered));
    tests.retain(|test| test.is_sampled || (arguments.exact && more_filters.contains(&test.name)));
    tests.sort_by(|a, b| a.name.cmp(&b.name));
    // The product's crates have only unit tests, and a quick run has all of those.
    let is_quick = env::var_os(QUICK).is_some() && !package.starts_with("utpx-");
    let is_selected = |name: &str| {
        let matches = |it: &String| if arguments.exact { name == it } else { name.contains(it) };
        (more_filters.is_empty() || more_filters.iter().any(matches))
            && !arguments.skip.iter().any(matches)
            && (!is_quick || TestList::QUICK.position(suite, name).is_some())
    };
    // libtest-mimic takes only one filter, but any number of names to leave out.
    let left_out = tests.iter().map(|test| test.name.clone()).filter(|name| !is_selected(name));
    (arguments.skip, arguments.exact) = (left_out.collect(), true);

    if !arguments.list && arguments.skip.len() < tests.len() {
        eprintln!("{suite}: {}", seed_note());
    }
    capture_panic_messages();
    let trials = tests.into_iter().map(|it| Trial::ignorable_test(it.name.clone(), || it.run()));
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
