//! What the injector needs to know of the program that a process runs.

use std::ops::Range;
use std::time::Instant;

use crate::arch::{SIGNAL_RETURN, SYSCALL_AND_RETURN};
use crate::error::{RESTART, Result, refused};
use crate::glibc;
use crate::glibc::{Image, Version};
use crate::memory::Memory;
use crate::target::AuxVector;
use crate::tracee::Backoff;

/// Before glibc 2.34, the last two have functions of their own.
const GLIBC: [&[u8]; 3] = [glibc::LIBC, b"libdl.so.2", b"libpthread.so.0"];
/// These runtimes must see every thread start.
const SANITIZERS: [&str; 3] = ["__asan_init", "__tsan_init", "__msan_init"];

/// An offset in `r_debug`.
const LOADER_STATE: u64 = 24;

pub struct Program {
    pub memory: Memory,
    pub auxv: AuxVector,
    pub version: Option<Version>,
    pub syscall_and_return: u64,
    pub signal_return: u64,
    /// Code that may hold a lock that starting a thread needs: glibc's, and any allocator's.
    pub locking_code: Vec<Range<u64>>,
    glibc: Vec<Image>,
    debug: u64,
}

impl Program {
    pub fn read(tid: u32, deadline: Instant) -> Result<Self> {
        let mut backoff = Backoff::new();
        loop {
            let (auxv, memory) = (AuxVector::read(tid)?, Memory::open(tid)?);
            auxv.check()?;
            let loader = glibc::loader(&memory, &auxv)?;
            let debug = loader.symbol(&memory, "_r_debug").unwrap_or(0);
            if is_settled(&memory, debug)
                && has_libc_started(&memory, &images(&memory, &auxv, debug))
                && let Some(program) = Self::examine(memory, auxv, &loader, debug)?
            {
                return Ok(program);
            }
            if Instant::now() > deadline {
                return Err(refused!("it has not finished loading its libraries; inject later"));
            }
            backoff.pause();
        }
    }

    fn examine(
        memory: Memory,
        auxv: AuxVector,
        loader: &Image,
        debug: u64,
    ) -> Result<Option<Self>> {
        let images = images(&memory, &auxv, debug);
        let glibc: Vec<_> =
            GLIBC.iter().map(|name| images.iter().find(|it| it.is_named(&memory, name))).collect();
        let Some(libc) = glibc[0] else { return Ok(None) };
        let glibc: Vec<Image> = glibc.into_iter().flatten().cloned().collect();

        let defines = |image: &Image, name| image.symbol(&memory, name).is_some();
        if images.iter().any(|image| SANITIZERS.iter().any(|name| defines(image, name))) {
            return Err(refused!("it is built with a sanitizer; {RESTART}"));
        }
        let allocators = images.iter().filter(|image| defines(image, "calloc"));
        let vdso = Image::at(&memory, auxv.get(libc::AT_SYSINFO_EHDR));
        let locking = allocators.chain(&glibc).chain([loader]).chain(&vdso);
        let find = |code| {
            libc.find_code(&memory, code)
                .ok_or_else(|| refused!("its libc lacks code that the injector uses; {RESTART}"))
        };
        Ok(Some(Self {
            version: libc.version(&memory),
            syscall_and_return: find(SYSCALL_AND_RETURN)?,
            signal_return: find(SIGNAL_RETURN)?,
            locking_code: locking.flat_map(Image::code).collect(),
            glibc,
            debug,
            memory,
            auxv,
        }))
    }

    /// One of glibc's.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.glibc.iter().find_map(|image| image.symbol(&self.memory, name))
    }

    /// Whether no library is being mapped or unmapped.
    pub fn is_settled(&self) -> bool {
        is_settled(&self.memory, self.debug)
    }
}

fn images(memory: &Memory, auxv: &AuxVector, debug: u64) -> Vec<Image> {
    Image::program(memory, auxv).into_iter().chain(glibc::libraries(memory, debug)).collect()
}

/// Until libc's constructor has run, loading the agent would run it, with no arguments and no
/// environment. It sets these two variables, of which the program may hold copies, and may clear one.
fn has_libc_started(memory: &Memory, images: &[Image]) -> bool {
    let value = |name| memory.word(images.iter().find_map(|it| it.symbol(memory, name))?);
    let first_letter = || memory.bytes(value("__progname_full")?, 1);
    value("__environ").is_some_and(|it| it != 0) || first_letter().is_some_and(|it| it != [0])
}

fn is_settled(memory: &Memory, debug: u64) -> bool {
    memory.int(debug.wrapping_add(LOADER_STATE)) == Some(0)
}
