//! The loaded objects' dynamic symbols and address slots, as they lie in memory.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use goblin::elf::dynamic::*;
use goblin::elf::reloc::{R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT};
use goblin::elf64::dynamic::Dyn;
use goblin::elf64::reloc::{Rela, r_sym, r_type};
use libc::{Elf64_Phdr, Elf64_Sym};

use crate::addr::PAGE;

pub struct Object<'a> {
    info: &'a libc::dl_phdr_info,
    headers: &'a [Elf64_Phdr],
    dynamic: &'a [Dyn],
}

/// Where an object keeps the address of a function that it calls.
pub struct Slot<'a> {
    pub name: &'a CStr,
    /// Whether the object has a function of that name itself.
    pub is_defined: bool,
    /// Whether the loader write-protects it once the object is relocated.
    pub is_protected: bool,
    word: &'a AtomicU64,
}

/// No object is unloaded meanwhile. `visit` must not call the loader.
pub fn for_each(mut visit: impl FnMut(&Object<'_>)) {
    type Visit<'a> = &'a mut dyn FnMut(&Object<'_>);
    unsafe extern "C" fn one(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a mapped object, and `visit` is the closure below.
        unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            if let Some(header) = headers.iter().find(|it| it.p_type == libc::PT_DYNAMIC) {
                let at = info.dlpi_addr.wrapping_add(header.p_vaddr) as *const Dyn;
                let dynamic = slice::from_raw_parts(at, header.p_memsz as usize / size_of::<Dyn>());
                (*visit.cast::<Visit<'_>>())(&Object { info, headers, dynamic });
            }
        }
        0
    }
    let mut visit: Visit<'_> = &mut visit;
    // SAFETY: `one` takes the pointer as this type, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(one), (&raw mut visit).cast()) };
}

impl Object<'_> {
    /// Differs for each object that has been at one address.
    pub fn identity(&self) -> (u64, u64) {
        (self.info.dlpi_subs, self.info.dlpi_phdr as u64)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.segments(libc::PT_LOAD).any(|segment| segment.contains(&address))
    }

    /// The names and addresses of the functions that it exports. Linkers put the names right behind
    /// the other tables, so this is for the agent itself only.
    pub fn exports(&self) -> impl Iterator<Item = (&CStr, u64)> {
        let symbols = self.table(DT_SYMTAB).unwrap_or(0);
        let others = [DT_STRTAB, DT_VERSYM, DT_VERNEED, DT_GNU_HASH, DT_HASH];
        let end = others.into_iter().filter_map(|tag| self.table(tag)).filter(|at| *at > symbols);
        let count = end.min().map_or(0, |end| (end - symbols) as usize / size_of::<Elf64_Sym>());
        (0..count as u32).filter_map(|index| {
            let (name, symbol) = self.symbol(index)?;
            let is_function = symbol.st_info & 0xf == goblin::elf::sym::STT_FUNC;
            (is_function && symbol.st_shndx != 0)
                .then(|| (name, self.info.dlpi_addr + symbol.st_value))
        })
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot<'_>> {
        let relative = self.value(DT_RELACOUNT).unwrap_or(0) as usize;
        let others = self.relocations(DT_RELA, DT_RELASZ).iter().skip(relative);
        let all = others.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        let protected = self.segments(libc::PT_GNU_RELRO).next().unwrap_or_default();
        let protected = protected.start / PAGE * PAGE..protected.end / PAGE * PAGE;
        all.filter(|it| matches!(r_type(it.r_info), R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT))
            .filter_map(move |relocation| {
                let (name, symbol) = self.symbol(r_sym(relocation.r_info))?;
                let at = self.info.dlpi_addr.wrapping_add(relocation.r_offset);
                // SAFETY: such a relocation names an aligned word of the object's.
                let word = unsafe { AtomicU64::from_ptr(at as *mut u64) };
                let (is_defined, is_protected) = (symbol.st_shndx != 0, protected.contains(&at));
                Some(Slot { name, is_defined, is_protected, word })
            })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<u64>> {
        self.headers.iter().filter(move |it| it.p_type == kind).map(|header| {
            let start = self.info.dlpi_addr.wrapping_add(header.p_vaddr);
            start..start + header.p_memsz
        })
    }

    fn value(&self, tag: u64) -> Option<u64> {
        let mut entries = self.dynamic.iter().take_while(|entry| entry.d_tag != DT_NULL);
        entries.find(|entry| entry.d_tag == tag).map(|entry| entry.d_val)
    }

    /// The loader makes some of these addresses absolute, where it can write to them.
    fn table(&self, tag: u64) -> Option<u64> {
        let value = self.value(tag)?;
        [value, value.wrapping_add(self.info.dlpi_addr)].into_iter().find(|at| self.contains(*at))
    }

    fn relocations(&self, table: u64, size: u64) -> &[Rela] {
        let Some((at, size)) = self.table(table).zip(self.value(size)) else { return &[] };
        // SAFETY: the dynamic section says that the table lies there.
        unsafe { slice::from_raw_parts(at as *const Rela, size as usize / size_of::<Rela>()) }
    }

    fn symbol(&self, index: u32) -> Option<(&CStr, &Elf64_Sym)> {
        let (symbols, names) = (self.table(DT_SYMTAB)?, self.table(DT_STRTAB)?);
        // SAFETY: the index is one of this table's, and a symbol's name is a C string.
        unsafe {
            let symbol = &*(symbols as *const Elf64_Sym).add(index as usize);
            Some((CStr::from_ptr((names + u64::from(symbol.st_name)) as _), symbol))
        }
    }
}

impl Slot<'_> {
    pub fn get(&self) -> u64 {
        self.word.load(Ordering::Relaxed)
    }

    /// Returns whether it worked. For a protected slot, the caller has the loader's lock.
    pub fn set(&self, function: u64) -> bool {
        let page = (self.word.as_ptr() as u64 / PAGE * PAGE) as *mut c_void;
        // SAFETY: the page stays readable, and ends up as the loader left it.
        let protect = |access| unsafe { libc::mprotect(page, PAGE as usize, access) } == 0;
        if self.is_protected && !protect(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        self.word.store(function, Ordering::Release);
        !self.is_protected || protect(libc::PROT_READ)
    }
}
