//! A loaded object's dynamic symbols.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::iter::successors;
use std::marker::PhantomData;

use goblin::elf::dynamic::{DT_GNU_HASH, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_VERDEF, DT_VERSYM};
use goblin::elf::sym::{STB_WEAK, STT_FUNC, st_bind, st_type};
use goblin::elf::symver::{VERSYM_HIDDEN, VERSYM_VERSION};
use libc::Elf64_Sym;

use super::Object;

/// Offsets in an `Elf64_Verdef`.
const VERSION_INDEX: u64 = 4;
const VERSION_NAMES: u64 = 12;
const VERSION_NEXT: u64 = 16;

pub struct Symbols<'a> {
    bias: u64,
    symbols: u64,
    strings: u64,
    hash: Hash,
    /// Each symbol's version, and the versions' names.
    versions: Option<(u64, u64)>,
    loaded: PhantomData<Object<'a>>,
}

/// The addresses of a hash table's parts.
enum Hash {
    /// Only the symbols from `first` on are in it.
    Gnu { buckets: u64, bucket_count: u32, chains: u64, first: u32 },
    /// It has an entry of `chains` for each symbol.
    SystemV { len: u32 },
}

/// `at` lies in a table that a loaded object's dynamic section leads to.
fn read<T: Copy>(at: u64, index: u32) -> T {
    // SAFETY: the loader has relied on the same tables, and they are integers.
    unsafe { (at as *const T).add(index as usize).read_unaligned() }
}

impl<'a> Object<'a> {
    pub fn symbols(&self) -> Option<Symbols<'a>> {
        let gnu = self.table(DT_GNU_HASH).map(|at| {
            let [bucket_count, first, filter_words] = read::<[u32; 3]>(at, 0);
            let buckets = at + 16 + 8 * u64::from(filter_words);
            Hash::Gnu {
                buckets,
                bucket_count,
                chains: buckets + 4 * u64::from(bucket_count),
                first,
            }
        });
        Some(Symbols {
            bias: self.bias,
            symbols: self.table(DT_SYMTAB)?,
            strings: self.table(DT_STRTAB)?,
            hash: gnu.or_else(|| Some(Hash::SystemV { len: read(self.table(DT_HASH)?, 1) }))?,
            versions: self.table(DT_VERDEF).and_then(|names| Some((self.table(DT_VERSYM)?, names))),
            loaded: PhantomData,
        })
    }
}

impl<'a> Symbols<'a> {
    /// The address of a function that the object defines: of that version, or else the default one.
    pub fn function(&self, name: &[u8], version: Option<&CStr>) -> Option<u64> {
        let named = || {
            let is_named = move |index: &u32| self.get(*index).0.to_bytes() == name;
            self.candidates(name).filter(is_named).filter(|index| self.address(*index).is_some())
        };
        let exact = version.and_then(|_| named().find(|it| self.version_name(*it) == version));
        let default = || named().find(|index| self.version(*index) & VERSYM_HIDDEN == 0);
        self.address(exact.or_else(default)?)
    }

    /// The names and addresses of all the functions that it defines.
    pub fn functions(&self) -> impl Iterator<Item = (&'a CStr, u64)> {
        (1..self.len()).filter_map(|index| Some((self.get(index).0, self.address(index)?)))
    }

    /// The non-weak symbols that another object must define.
    pub fn imports(&self) -> impl Iterator<Item = &'a CStr> {
        let is_needed = |it: &Elf64_Sym| it.st_shndx == 0 && st_bind(it.st_info) != STB_WEAK;
        let all = (1..self.len()).map(|index| self.get(index));
        all.filter(move |(_, symbol)| is_needed(symbol)).map(|(name, _)| name)
    }

    /// # Safety
    /// `index` must be within the symbol table.
    pub(super) unsafe fn at(&self, index: u32) -> (&'a CStr, Elf64_Sym) {
        self.get(index)
    }

    fn get(&self, index: u32) -> (&'a CStr, Elf64_Sym) {
        let symbol: Elf64_Sym = read(self.symbols, index);
        (self.string(symbol.st_name), symbol)
    }

    fn address(&self, index: u32) -> Option<u64> {
        let symbol: Elf64_Sym = read(self.symbols, index);
        (st_type(symbol.st_info) == STT_FUNC && symbol.st_shndx != 0)
            .then(|| self.bias.wrapping_add(symbol.st_value))
    }

    /// The indices of the symbols that may have this name.
    fn candidates(&self, name: &[u8]) -> impl Iterator<Item = u32> + use<> {
        match self.hash {
            Hash::Gnu { buckets, bucket_count, .. } => {
                let step = |sum: u32, byte: &u8| sum.wrapping_mul(33).wrapping_add((*byte).into());
                let bucket = name.iter().fold(5381, step).checked_rem(bucket_count);
                self.chain(bucket.map_or(0, |bucket| read(buckets, bucket)))
            }
            Hash::SystemV { len } => 1..len,
        }
    }

    /// The symbols of a GNU table's bucket follow one another.
    fn chain(&self, start: u32) -> std::ops::Range<u32> {
        match self.hash {
            Hash::Gnu { chains, first, .. } if start >= first.max(1) => {
                let last = (start..).find(|index| read::<u32>(chains, index - first) & 1 == 1);
                start..last.map_or(start, |last| last + 1)
            }
            _ => 0..0,
        }
    }

    fn len(&self) -> u32 {
        match self.hash {
            Hash::Gnu { buckets, bucket_count, first, .. } => {
                let last = (0..bucket_count).map(|bucket| read::<u32>(buckets, bucket)).max();
                self.chain(last.unwrap_or(0)).end.max(first)
            }
            Hash::SystemV { len } => len,
        }
    }

    fn version(&self, index: u32) -> u16 {
        self.versions.map_or(0, |(by_symbol, _)| read(by_symbol, index))
    }

    fn version_name(&self, index: u32) -> Option<&'a CStr> {
        let follow = |at: u64, field| at + u64::from(read::<u32>(at + field, 0));
        let next = |at: &u64| Some(follow(*at, VERSION_NEXT)).filter(|next| next != at);
        let wanted = self.version(index) & VERSYM_VERSION;
        let mut all = successors(Some(self.versions?.1), next);
        let found = all.find(|at| read::<u16>(at + VERSION_INDEX, 0) == wanted)?;
        Some(self.string(read(follow(found, VERSION_NAMES), 0)))
    }

    fn string(&self, offset: u32) -> &'a CStr {
        // SAFETY: the offset comes from the object's tables, and is that of a C string.
        unsafe { CStr::from_ptr((self.strings + u64::from(offset)) as _) }
    }
}

#[cfg(test)]
mod tests {
    use crate::loader::with_objects;

    #[test]
    fn a_lookup_agrees_with_the_loader_s_for_every_version() {
        let name = c"pthread_cond_signal";
        let ours = |version| {
            with_objects(|all| {
                all.iter().find_map(|it| it.symbols()?.function(name.to_bytes(), version))
            })
        };
        // SAFETY: the names are C strings.
        let theirs = |version: &std::ffi::CStr| unsafe {
            Some(libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr()) as u64)
        };
        let (old, new) = (c"GLIBC_2.2.5", c"GLIBC_2.3.2");
        assert_ne!(theirs(old), theirs(new));
        assert_eq!([ours(Some(old)), ours(Some(new))], [theirs(old), theirs(new)]);
        assert_eq!([ours(None), ours(Some(c"UNKNOWN"))], [theirs(new); 2]);
    }
}
