//! A target's loader and libraries, read from its memory: their files may be out of reach, or gone.

use std::fmt;
use std::ops::Range;

use goblin::elf::Elf;
use goblin::elf::dynamic::{DT_GNU_HASH, DT_NULL, DT_SONAME, DT_STRTAB, DT_SYMTAB};
use goblin::elf::program_header::{PF_X, PT_DYNAMIC, PT_LOAD};

use crate::error::{Result, refused};
use crate::memory::{Memory, PAGE, position};
use crate::target::AuxVector;

pub const LIBC: &[u8] = b"libc.so.6";
/// Only libraries that the program started with matter, and those come first.
const MAX_LIBRARIES: usize = 1024;
/// An offset in `r_debug`.
const FIRST_LIBRARY: u64 = 8;
const MAX_HEADERS: u64 = 64;
const MAX_DYNAMIC_ENTRIES: u64 = 4096;
const MAX_CHAIN: u64 = 256;
const HEADER_WORDS: u64 = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u32, u32);

impl Version {
    /// The oldest glibc that can load a file.
    pub fn needed_by(elf: &Elf<'_>) -> Self {
        let mut oldest = Self::default();
        for library in elf.verneed.iter().flatten() {
            let names = library.iter().filter_map(|it| elf.dynstrtab.get_at(it.vna_name));
            let numbers = names.filter_map(|name| name.as_bytes().strip_prefix(b"GLIBC_"));
            oldest = numbers.filter_map(Self::parse).fold(oldest, Self::max);
        }
        oldest
    }

    /// From text that starts like `2.34`.
    fn parse(text: &[u8]) -> Option<Self> {
        let mut numbers = text.split(|byte| !byte.is_ascii_digit());
        let mut next = || str::from_utf8(numbers.next()?).ok()?.parse().ok();
        Some(Self(next()?, next()?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A loaded ELF file.
#[derive(Clone)]
pub struct Image {
    bias: u64,
    /// The addresses that come from the file, and whether each range is code.
    segments: Vec<(Range<u64>, bool)>,
    dynamic: Vec<[u64; 2]>,
    pub entry: Option<u64>,
}

impl Image {
    /// One whose ELF header is at `base`.
    pub fn at(memory: &Memory, base: u64) -> Option<Self> {
        let header = memory.words(base, 8).filter(|it| it[0] as u32 == 0x464c_457f)?;
        let image = Self::new(memory, base, base.checked_add(header[4])?, header[7] & 0xffff)?;
        Some(Self { entry: Some(base.wrapping_add(header[3])), ..image })
    }

    /// The program itself, which may be at a fixed address.
    pub fn program(memory: &Memory, auxv: &AuxVector) -> Option<Self> {
        let (headers, count) = (auxv.get(libc::AT_PHDR), auxv.get(libc::AT_PHNUM));
        let words = memory.words(headers, count.min(MAX_HEADERS) * HEADER_WORDS)?;
        let own = words.chunks(HEADER_WORDS as usize).find(|it| it[0] as u32 == libc::PT_PHDR);
        match own {
            Some(own) => Self::new(memory, headers.wrapping_sub(own[2]), headers, count),
            None => Self::at(memory, headers / PAGE * PAGE),
        }
    }

    fn new(memory: &Memory, bias: u64, headers: u64, count: u64) -> Option<Self> {
        let mut image = Self { bias, segments: Vec::new(), dynamic: Vec::new(), entry: None };
        let words = memory.words(headers, count.min(MAX_HEADERS) * HEADER_WORDS)?;
        for header in words.chunks(HEADER_WORDS as usize) {
            let (kind, flags) = (header[0] as u32, (header[0] >> 32) as u32);
            let (start, len) = (bias.wrapping_add(header[2]), header[4]);
            if kind == PT_LOAD {
                image.segments.push((start..start.checked_add(len)?, flags & PF_X != 0));
            } else if kind == PT_DYNAMIC {
                let words = memory.words(start, (len / 16).min(MAX_DYNAMIC_ENTRIES) * 2)?;
                let entries = words.as_chunks().0.iter().copied();
                image.dynamic = entries.take_while(|[tag, _]| *tag != DT_NULL).collect();
            }
        }
        Some(image)
    }

    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments.iter().filter(|(_, is_code)| *is_code).map(|(range, _)| range.clone())
    }

    /// The address of these bytes among its code.
    pub fn find_code(&self, memory: &Memory, wanted: &[u8]) -> Option<u64> {
        self.code().find_map(|code| {
            let bytes = memory.bytes(code.start, code.end - code.start)?;
            Some(code.start + position(&bytes, wanted)? as u64)
        })
    }

    /// libc states it, and since 2.33 the loader does.
    pub fn version(&self, memory: &Memory) -> Option<Version> {
        const BEFORE: &[u8] = b"release version ";
        let mut segments = self.segments.clone();
        segments.sort_by_key(|(_, is_code)| *is_code);
        segments.iter().find_map(|(range, _)| {
            let bytes = memory.bytes(range.start, range.end - range.start)?;
            Version::parse(&bytes[position(&bytes, BEFORE)? + BEFORE.len()..])
        })
    }

    /// The names that entries of the dynamic section with this tag give.
    pub fn names(&self, memory: &Memory, tag: u64) -> Vec<Vec<u8>> {
        let name = |offset| memory.string(self.table(DT_STRTAB)?.checked_add(offset)?, 256);
        self.dynamic.iter().filter(|it| it[0] == tag).filter_map(|it| name(it[1])).collect()
    }

    pub fn is_named(&self, memory: &Memory, name: &[u8]) -> bool {
        self.names(memory, DT_SONAME) == [name]
    }

    /// The address of a symbol that it defines.
    pub fn symbol(&self, memory: &Memory, name: &str) -> Option<u64> {
        let hash =
            name.bytes().fold(5381u32, |sum, it| sum.wrapping_mul(33).wrapping_add(it.into()));
        let (table, symbols) = (self.table(DT_GNU_HASH)?, self.table(DT_SYMTAB)?);
        let int = |index: u64| memory.int(table.checked_add(4 * index)?).map(u64::from);
        let (buckets, first, filter_words) = (int(0)?, int(1)?, int(2)?);
        let buckets_at = 4 + 2 * filter_words;
        let start = int(buckets_at + u64::from(hash).checked_rem(buckets)?)?;
        for index in start..start + MAX_CHAIN {
            let chained = int(buckets_at + buckets + index.checked_sub(first)?)?;
            if chained | 1 == u64::from(hash | 1) {
                let symbol = memory.words(symbols.checked_add(24 * index)?, 2)?;
                let name_at = self.table(DT_STRTAB)?.checked_add(symbol[0] & 0xffff_ffff)?;
                if symbol[0] >> 48 != 0 && memory.string(name_at, 256)? == name.as_bytes() {
                    return Some(self.bias.wrapping_add(symbol[1]));
                }
            }
            if chained & 1 == 1 {
                break;
            }
        }
        None
    }

    /// The loader makes these addresses absolute as it starts.
    fn table(&self, tag: u64) -> Option<u64> {
        let [_, value] = *self.dynamic.iter().find(|entry| entry[0] == tag)?;
        let is_inside = |at: &u64| self.segments.iter().any(|(range, _)| range.contains(at));
        [value, value.wrapping_add(self.bias)].into_iter().find(is_inside)
    }
}

/// glibc's loader, if that is what runs the program.
pub fn loader(memory: &Memory, auxv: &AuxVector) -> Result<Image> {
    let is_glibc = |image: &Image| image.symbol(memory, "_rtld_global").is_some();
    match auxv.get(libc::AT_BASE) {
        // The loader can be run as a program.
        0 => Image::program(memory, auxv).filter(is_glibc).ok_or_else(|| {
            refused!("it is linked statically, so it cannot load the agent; link it dynamically")
        }),
        base => Image::at(memory, base).filter(is_glibc).ok_or_else(|| {
            refused!("it uses musl or another C library, and the agent needs glibc; use glibc")
        }),
    }
}

/// The list of the loader's `r_debug`, as far as it can be read while the program runs.
pub fn libraries(memory: &Memory, debug: u64) -> Vec<Image> {
    // A `link_map` starts with the library's address, its name, its dynamic section and the next.
    let entry = |at| memory.words(at, 4);
    let first = memory.word(debug.wrapping_add(FIRST_LIBRARY)).and_then(entry);
    let entries = std::iter::successors(first, |before| entry(before[3])).take(MAX_LIBRARIES);
    entries.filter_map(|entry| Image::at(memory, entry[0])).collect()
}
