//! Executable memory: pages for trampolines and stubs, and writes to a library's code.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::{io, mem, ptr};

use nix::sys::mman::{MapFlags, MsFlags, ProtFlags, mprotect, msync, munmap};
use utpx_common::injection::JUMP_LEN;
use utpx_mirror::addr::PAGE;

use crate::arch::BREAKPOINT;
use crate::arch::detour::{DetourError, Function, Patch};
use crate::sys;

/// More than the average size of a stub or a trampoline.
const SLOT: usize = 80;
const WRITE_ATTEMPTS: usize = 100;

/// Writable until sealed; unmapped if never sealed.
pub struct CodePages {
    at: NonNull<c_void>,
    len: usize,
    used: usize,
}

impl CodePages {
    /// Room for `slots` pieces of code, within a 32-bit jump of `address` if possible.
    pub fn near(address: u64, slots: usize) -> io::Result<CodePages> {
        const STEP: u64 = 1 << 20;
        let len = (slots.max(1) * SLOT).next_multiple_of(PAGE as usize);
        let map = |hint, flags| sys::map_anonymous(hint, len, sys::READ_WRITE, flags);
        let mut hints =
            (1..1024).flat_map(|i| [address.wrapping_sub(i * STEP), address + i * STEP]);
        let near = hints.find_map(|hint| map(hint, MapFlags::MAP_FIXED_NOREPLACE).ok());
        let at = near.map_or_else(|| map(0, MapFlags::empty()), Ok)?;
        Ok(CodePages { at, len, used: 0 })
    }

    /// Stores the code that `make` builds for the address it is given, and returns that address.
    pub fn add(
        &mut self,
        make: impl FnOnce(u64) -> Result<Vec<u8>, DetourError>,
    ) -> Result<u64, DetourError> {
        let at = self.at.as_ptr().cast::<u8>().wrapping_add(self.used);
        let code = make(at as u64)?;
        if self.used + code.len() > self.len {
            return Err(DetourError::Immovable);
        }
        // SAFETY: the code lies in our writable mapping, as just checked.
        unsafe { ptr::copy_nonoverlapping(code.as_ptr(), at, code.len()) };
        self.used += code.len().next_multiple_of(32);
        Ok(at as u64)
    }

    /// Makes the code executable, for the rest of the process's life.
    pub fn seal(self) -> io::Result<()> {
        // SAFETY: the mapping is this value's own, and is not written again.
        unsafe { make_executable(self.at.as_ptr() as u64, self.len) }?;
        mem::forget(self);
        Ok(())
    }
}

impl Drop for CodePages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing jumps to it before it is sealed.
        let _ = unsafe { munmap(self.at, self.len) };
    }
}

/// Whether the loaded code matches the file in the range that a patch displaces, and calls will
/// reach the start of the patch.
pub fn is_loaded(function: Function<'_>, displaced: Range<usize>) -> bool {
    // A file that was replaced after loading can name any address.
    let mut loaded = vec![0; displaced.end];
    read_own(function.address, &mut loaded) && leaves_room(&loaded, function.code, displaced.start)
}

/// Other tools may change the bytes before the patch: each tracer chooses its own breakpoint site,
/// and an inline hook that fits there resumes at or before the patch.
fn leaves_room(loaded: &[u8], file: &[u8], patch: usize) -> bool {
    let (before, displaced) = loaded.split_at(patch);
    let is_only_probed =
        || before.iter().zip(file).all(|(it, file)| it == file || *it == BREAKPOINT);
    file[patch..].starts_with(displaced) && (patch >= JUMP_LEN || is_only_probed())
}

pub fn is_applied(patch: &Patch) -> bool {
    let mut loaded = [0; JUMP_LEN];
    read_own(patch.at, &mut loaded) && loaded == patch.new
}

/// Applies all the patches or none.
///
/// # Safety
/// Their library must be loaded, and no thread may be running the code that they change.
pub unsafe fn apply(patches: &[Patch]) -> Result<(), (&'static str, io::Error)> {
    let text = Text::open();
    // SAFETY: the caller's promise.
    let write = |at, bytes| unsafe { text.write(at, bytes) };
    for (done, patch) in patches.iter().enumerate() {
        if let Err(error) = write(patch.at, &patch.new) {
            for patch in &patches[..done] {
                // A write to the same bytes has just succeeded.
                let _ = write(patch.at, &patch.old);
            }
            return Err((patch.name, error));
        }
    }
    Ok(())
}

/// Writes to a library's code.
pub struct Text(Option<File>);

impl Text {
    pub fn open() -> Text {
        // Preferred to `mprotect`, since the kernel sets no uprobe in a writable mapping.
        Text(OpenOptions::new().write(true).open("/proc/thread-self/mem").ok())
    }

    /// # Safety
    /// The range must be in a library's read-only pages, and no thread may be using these bytes.
    pub unsafe fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        if self.0.as_ref().is_some_and(|memory| memory.write_all_at(bytes, at).is_ok()) {
            return Ok(());
        }
        // Before Linux 6.16 a uprobe is removed by replacing its page with a copy, which may have
        // been made before the write. `mprotect` waits for that to end.
        for _ in 0..WRITE_ATTEMPTS {
            // SAFETY: the caller's promise, and the range is writable during the copy.
            unsafe {
                protect(at, bytes.len(), sys::READ_WRITE | ProtFlags::PROT_EXEC)?;
                ptr::copy_nonoverlapping(bytes.as_ptr(), at as *mut u8, bytes.len());
                make_executable(at, bytes.len())?;
            }
            let mut loaded = vec![0; bytes.len()];
            if read_own(at, &mut loaded) && loaded == bytes {
                return Ok(());
            }
        }
        Err(io::Error::other("something else keeps changing its code"))
    }
}

/// # Safety
/// Nothing may need to write to the range's pages.
pub unsafe fn make_executable(at: u64, len: usize) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { protect(at, len, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC) }
}

unsafe fn protect(at: u64, len: usize, protection: ProtFlags) -> io::Result<()> {
    let into_page = at % PAGE;
    // SAFETY: the callers keep the range readable, and nothing else writes to it.
    Ok(unsafe { mprotect(sys::non_null(at - into_page)?, into_page as usize + len, protection) }?)
}

/// Reads this process's memory, if all of it is mapped.
fn read_own(at: u64, bytes: &mut [u8]) -> bool {
    let into_page = at % PAGE;
    let len = into_page as usize + bytes.len();
    // SAFETY: `msync` on code does nothing, but fails on a range with a hole in it. The loader
    // maps a library's code readable, and its lock keeps the library there.
    unsafe {
        let mapped = sys::non_null(at - into_page)
            .and_then(|page| msync(page, len, MsFlags::MS_ASYNC))
            .is_ok();
        if mapped {
            ptr::copy_nonoverlapping(at as *const u8, bytes.as_mut_ptr(), bytes.len());
        }
        mapped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tools_may_change_only_the_bytes_before_the_patch() {
        let file: Vec<u8> = (1..=20).collect();
        let has_room = |patch, at: usize, change: &[u8]| {
            let mut loaded = file[..patch + JUMP_LEN].to_vec();
            loaded[at..][..change.len()].copy_from_slice(change);
            leaves_room(&loaded, &file, patch)
        };
        assert!(has_room(1, 0, &[BREAKPOINT]) && has_room(12, 0, &[BREAKPOINT]));
        assert!(has_room(12, 0, &[0xe9; 12]));
        assert!(!has_room(12, 0, &[0xe9; 13]));
        assert!(!has_room(1, 4, &[BREAKPOINT]));
        // The jump's last byte happens to be the file's.
        assert!(!has_room(4, 0, &[0xe9, 0, 0, 0, 5]));
    }
}
