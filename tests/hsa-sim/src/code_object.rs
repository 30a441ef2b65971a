//! Reads an AMD code object: its memory image, its symbols and its kernels' arguments.
//!
//! This shares no code with the product's parser, so that a mistake in either shows in the tests.

use std::ffi::CString;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::sym::STT_OBJECT;
use gpu_sim::Param;
use serde::Deserialize;

const METADATA_NOTE: u32 = 32;
const ABSOLUTE_64: u32 = 3;
const RELATIVE_64: u32 = 13;

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Signature>,
}

#[derive(Clone, Deserialize)]
pub struct Signature {
    #[serde(rename = ".name")]
    pub name: String,
    /// The symbol of the kernel's descriptor.
    #[serde(rename = ".symbol")]
    descriptor: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
}

#[derive(Clone, Deserialize)]
struct Argument {
    #[serde(rename = ".offset")]
    offset: usize,
    #[serde(rename = ".size")]
    size: usize,
    #[serde(rename = ".value_kind")]
    kind: String,
}

impl Signature {
    /// The parameters in the kernel's source, without those that the runtime adds.
    pub fn params(&self) -> Vec<Param> {
        let declared = self.arguments.iter().filter(|arg| !arg.kind.starts_with("hidden_"));
        declared.map(|&Argument { offset, size, .. }| Param { offset, size }).collect()
    }
}

pub struct Symbol {
    pub name: CString,
    pub offset: u64,
    pub size: u64,
    /// `None` for a variable.
    pub kernel: Option<Signature>,
}

/// Each method gives `None` for an object that is not well formed.
pub struct CodeObject<'a> {
    file: &'a [u8],
    elf: Elf<'a>,
}

impl<'a> CodeObject<'a> {
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        Some(Self { file, elf: Elf::parse(file).ok()? })
    }

    pub fn image_len(&self) -> Option<u64> {
        self.elf.program_headers.iter().map(|segment| segment.p_vaddr + segment.p_memsz).max()
    }

    /// The bytes that the object has in memory when it is loaded at `base`.
    pub fn image(&self, base: u64) -> Option<Vec<u8>> {
        let mut image = vec![0; self.image_len()? as usize];
        let mut put = |offset: u64, bytes: &[u8]| {
            let place = image.get_mut(offset as usize..)?.get_mut(..bytes.len());
            place.map(|place| place.copy_from_slice(bytes))
        };
        for segment in self.elf.program_headers.iter().filter(|segment| segment.p_type == PT_LOAD) {
            put(segment.p_vaddr, self.file.get(segment.file_range())?)?;
        }
        for relocation in &self.elf.dynrelas {
            let target = match relocation.r_type {
                ABSOLUTE_64 => self.elf.dynsyms.get(relocation.r_sym)?.st_value,
                RELATIVE_64 => 0,
                _ => return None,
            };
            let address = (base + target).wrapping_add_signed(relocation.r_addend?);
            put(relocation.r_offset, &address.to_le_bytes())?;
        }
        Some(image)
    }

    /// The variables and the kernels' descriptors, static ones included.
    pub fn symbols(&self) -> Option<Vec<Symbol>> {
        let mut notes = self.elf.iter_note_headers(self.file)?.flatten();
        let note = notes.find(|note| note.n_type == METADATA_NOTE)?;
        let Metadata { kernels } = rmp_serde::from_slice(note.desc).ok()?;
        let (table, names) = match self.elf.syms.is_empty() {
            true => (&self.elf.dynsyms, &self.elf.dynstrtab),
            false => (&self.elf.syms, &self.elf.strtab),
        };
        let objects = table.iter().filter(|symbol| symbol.st_type() == STT_OBJECT);
        let symbols = objects.map(|symbol| {
            let name = names.get_at(symbol.st_name)?;
            Some(Symbol {
                name: CString::new(name).ok()?,
                offset: symbol.st_value,
                size: symbol.st_size,
                kernel: kernels.iter().find(|kernel| kernel.descriptor == name).cloned(),
            })
        });
        symbols.collect()
    }
}
