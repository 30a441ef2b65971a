//! An object's GOT entries, which hold the addresses of the functions that it calls.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use goblin::elf::dynamic::{DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELACOUNT, DT_RELASZ};
use goblin::elf64::reloc::{Rela, r_sym, r_type};
use nix::sys::mman::{ProtFlags, mprotect};
use utpx_mirror::addr::PAGE;

use super::Object;
use crate::arch::GOT_RELOCATIONS;
use crate::sys;

pub struct GotEntry<'a> {
    pub name: &'a CStr,
    /// Whether the object has a function of that name itself.
    pub is_defined: bool,
    /// Whether it is in the RELRO segment, which the loader write-protects after relocation.
    pub is_protected: bool,
    word: &'a AtomicU64,
}

impl<'a> Object<'a> {
    pub fn got_entries(&self) -> impl Iterator<Item = GotEntry<'a>> {
        let (symbols, relative) = (self.symbols(), self.value(DT_RELACOUNT).unwrap_or(0) as usize);
        let others = self.relocations(DT_RELA, DT_RELASZ).iter().skip(relative);
        let all = others.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        let protected = self.segments(libc::PT_GNU_RELRO).next().unwrap_or_default();
        let protected = protected.start / PAGE * PAGE..protected.end / PAGE * PAGE;
        all.filter(|it| GOT_RELOCATIONS.contains(&r_type(it.r_info))).filter_map(
            move |relocation| {
                // SAFETY: a relocation holds a valid symbol index.
                let (name, symbol) = unsafe { symbols.as_ref()?.at(r_sym(relocation.r_info)) };
                let at = self.bias.wrapping_add(relocation.r_offset);
                // SAFETY: such a relocation names an aligned word of the object's.
                let word = unsafe { AtomicU64::from_ptr(at as *mut u64) };
                let (is_defined, is_protected) = (symbol.st_shndx != 0, protected.contains(&at));
                Some(GotEntry { name, is_defined, is_protected, word })
            },
        )
    }

    fn relocations(&self, table: u64, size: u64) -> &'a [Rela] {
        let Some((at, size)) = self.table(table).zip(self.value(size)) else { return &[] };
        // SAFETY: the dynamic section says that the table lies there.
        unsafe { slice::from_raw_parts(at as *const Rela, size as usize / size_of::<Rela>()) }
    }
}

impl GotEntry<'_> {
    pub fn get(&self) -> u64 {
        self.word.load(Ordering::Relaxed)
    }

    /// Returns whether it succeeded.
    ///
    /// # Safety
    /// `function` must be a valid replacement for the function of this name. For a protected
    /// entry, the caller must hold the loader's lock.
    pub unsafe fn set(&self, function: u64) -> bool {
        let page = sys::non_null(self.word.as_ptr() as u64 / PAGE * PAGE);
        // SAFETY: the page stays readable, and ends up as the loader left it.
        let protect = |access| page.and_then(|it| unsafe { mprotect(it, PAGE as usize, access) });
        if self.is_protected && protect(sys::READ_WRITE).is_err() {
            return false;
        }
        self.word.store(function, Ordering::Release);
        !self.is_protected || protect(ProtFlags::PROT_READ).is_ok()
    }
}
