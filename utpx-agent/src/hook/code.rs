//! Executable memory: pages for the hooks' own code, and writes to a library's.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::OpenOptions;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::{io, mem, ptr};

use utpx_common::injection::{JUMP_LEN, Site};

use super::detour::DetourError;
use super::library::Function;
use crate::addr::PAGE;

/// Room for one stub, or for one copy of a prologue.
const SLOT: usize = 64;
const INT3: u8 = 0xcc;

/// Writable until sealed; unmapped if never sealed.
pub struct CodePages {
    at: *mut u8,
    len: usize,
    used: usize,
}

impl CodePages {
    /// Room for `slots` pieces of code, within a 32-bit jump of a library that starts at `base`.
    pub fn near(base: u64, slots: usize) -> io::Result<CodePages> {
        const STEP: u64 = 1 << 20;
        let len = (slots.max(1) * SLOT).next_multiple_of(PAGE as usize);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        for hint in (1..1024).flat_map(|i| [base.wrapping_sub(i * STEP), base + i * STEP]) {
            // SAFETY: with these flags the call never replaces a mapping.
            let at = unsafe { libc::mmap(hint as *mut c_void, len, protection, flags, -1, 0) };
            if at != libc::MAP_FAILED {
                return Ok(CodePages { at: at.cast(), len, used: 0 });
            }
        }
        Err(io::Error::last_os_error())
    }

    /// Stores the code that `make` builds for the address it is given, and returns that address.
    pub fn add(
        &mut self,
        make: impl FnOnce(u64) -> Result<Vec<u8>, DetourError>,
    ) -> Result<u64, DetourError> {
        let at = self.at.wrapping_add(self.used);
        let code = make(at as u64)?;
        if code.len() > SLOT || self.used + SLOT > self.len {
            return Err(DetourError::Immovable);
        }
        // SAFETY: the slot lies in our writable mapping, as just checked.
        unsafe { ptr::copy_nonoverlapping(code.as_ptr(), at, code.len()) };
        self.used += SLOT;
        Ok(at as u64)
    }

    /// Makes the code executable, for the rest of the process's life.
    pub fn seal(self) -> io::Result<()> {
        protect(self.at as u64, self.len, libc::PROT_READ | libc::PROT_EXEC)?;
        mem::forget(self);
        Ok(())
    }
}

impl Drop for CodePages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing jumps to it before it is sealed.
        unsafe { libc::munmap(self.at.cast(), self.len) };
    }
}

/// Whether memory holds the file's bytes at these offsets, but for a uprobe at `probe`.
pub fn is_loaded(function: Function<'_>, offsets: Range<usize>, probe: usize) -> bool {
    // A file that was replaced after loading can name any address.
    let mut loaded = vec![0; offsets.len()];
    let read = read_own(function.address + offsets.start as u64, &mut loaded);
    read && offsets
        .zip(loaded)
        .all(|(offset, byte)| byte == function.code[offset] || (offset, byte) == (probe, INT3))
}

pub struct Patch {
    pub name: &'static str,
    pub at: u64,
    pub old: [u8; JUMP_LEN],
    pub new: [u8; JUMP_LEN],
    /// As in a [`Site`]. `None` if a thread in the old bytes could not be moved out of them.
    pub moves: Option<[u64; JUMP_LEN - 1]>,
}

impl Patch {
    pub fn site(&self) -> Option<Site> {
        let mut jump = [0; 8];
        jump[..JUMP_LEN].copy_from_slice(&self.new);
        Some(Site { at: self.at, jump: u64::from_le_bytes(jump), moves: self.moves? })
    }

    pub fn is_applied(&self) -> bool {
        let mut loaded = [0; JUMP_LEN];
        read_own(self.at, &mut loaded) && loaded == self.new
    }
}

/// Applies all the patches or none. No thread may be running the code that they change.
pub fn apply(patches: &[Patch]) -> Result<(), (&'static str, io::Error)> {
    // Preferred to `mprotect`, since the kernel sets no uprobe in a mapping while it is writable.
    let memory = OpenOptions::new().write(true).open("/proc/self/mem");
    let write = |at, bytes: &[u8]| match &memory {
        Ok(memory) if memory.write_all_at(bytes, at).is_ok() => Ok(()),
        _ => write_unprotected(at, bytes),
    };
    for (done, patch) in patches.iter().enumerate() {
        if let Err(error) = write(patch.at, &patch.new) {
            for patch in &patches[..done] {
                // This has just worked for the same bytes.
                let _ = write(patch.at, &patch.old);
            }
            return Err((patch.name, error));
        }
    }
    Ok(())
}

fn write_unprotected(at: u64, bytes: &[u8]) -> io::Result<()> {
    let text = libc::PROT_READ | libc::PROT_EXEC;
    protect(at, bytes.len(), text | libc::PROT_WRITE)?;
    // SAFETY: `at` is a patch site that `is_loaded` has checked, and is writable now.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), at as *mut u8, bytes.len()) };
    protect(at, bytes.len(), text)
}

fn protect(at: u64, len: usize, protection: i32) -> io::Result<()> {
    let into_page = at % PAGE;
    // SAFETY: the range holds code, and stays readable and executable or becomes so.
    match unsafe { libc::mprotect((at - into_page) as _, into_page as usize + len, protection) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Reads this process's memory, if all of it is mapped.
fn read_own(at: u64, bytes: &mut [u8]) -> bool {
    let into_page = at % PAGE;
    let len = into_page as usize + bytes.len();
    // SAFETY: `msync` on code does nothing, but fails on a range with a hole in it. The loader
    // maps a library's code readable, and its lock keeps the library there.
    unsafe {
        let mapped = libc::msync((at - into_page) as _, len, libc::MS_ASYNC) == 0;
        if mapped {
            ptr::copy_nonoverlapping(at as *const u8, bytes.as_mut_ptr(), bytes.len());
        }
        mapped
    }
}
