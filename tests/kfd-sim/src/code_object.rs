//! Reads an AMD code object that the runtime has loaded: its variables and its kernels' arguments.
//!
//! Its first segment has the ELF headers, the metadata, the dynamic symbols and the kernel
//! descriptors. This shares no code with the product's parser, so that a mistake in either shows.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::dynamic::{DT_HASH, DT_STRTAB, DT_SYMTAB};
use goblin::elf::program_header::{PT_DYNAMIC, PT_LOAD, PT_NOTE};
use goblin::elf::sym::{STT_OBJECT, Symtab};
use goblin::elf::{Elf, ProgramHeader};
use gpu_sim::{Param, Variables};
use serde::Deserialize;

use crate::memory;
use crate::process::machine;

const PAGE: u64 = 4096;
const METADATA_NOTE: u32 = 32;
const AMDGPU: u16 = 224;
const LAYOUT: Ctx = Ctx { container: Container::Big, le: Endian::Little };

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Signature>,
}

#[derive(Deserialize)]
pub struct Signature {
    #[serde(rename = ".name")]
    pub name: String,
    /// The symbol of the kernel's descriptor.
    #[serde(rename = ".symbol")]
    descriptor: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
}

#[derive(Deserialize)]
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

pub struct CodeObject {
    base: u64,
    first_segment: Vec<u8>,
    /// By the address of the descriptor, which is what a dispatch packet names.
    pub kernels: BTreeMap<u64, Signature>,
    pub variables: Variables,
}

pub fn starts_at(address: u64) -> bool {
    let header = machine().space.read(address, 20).unwrap_or_default();
    header.starts_with(b"\x7fELF") && header.ends_with(&AMDGPU.to_le_bytes())
}

impl CodeObject {
    /// The one that holds a descriptor. The runtime's own kernels are in none.
    pub fn around(descriptor: u64) -> Option<Self> {
        let region = machine().space.find(descriptor).filter(|it| it.device().is_some())?;
        let mut pages = (region.start / PAGE..=descriptor / PAGE).rev().map(|page| page * PAGE);
        let base = pages.find(|page| starts_at(*page))?;
        Self::read(base).filter(|object| object.kernels.contains_key(&descriptor))
    }

    /// The runtime reuses the addresses of an object that it has unloaded.
    pub fn is_still_loaded(&self) -> bool {
        let now = machine().space.read(self.base, self.first_segment.len() as u64);
        now.is_ok_and(|bytes| bytes == self.first_segment)
    }

    fn read(base: u64) -> Option<Self> {
        let page = memory::bytes(base, PAGE);
        let header = Elf::parse_header(&page).ok()?;
        let segments =
            ProgramHeader::parse(&page, header.e_phoff as usize, header.e_phnum.into(), LAYOUT)
                .ok()?;
        let of_kind = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
        let contents = |it: &ProgramHeader| memory::bytes(base + it.p_vaddr, it.p_filesz);
        let first = contents(of_kind(PT_LOAD).next()?);

        let dynamic: Vec<[u64; 2]> =
            bytemuck::pod_collect_to_vec(&contents(of_kind(PT_DYNAMIC).next()?));
        let table =
            |tag| dynamic.iter().find(|entry| entry[0] == tag).map(|entry| entry[1] as usize);
        let (count, strings) = (int(&first, table(DT_HASH)? + 4)?, table(DT_STRTAB)?);
        let symbols = Symtab::parse(&first, table(DT_SYMTAB)?, count, LAYOUT).ok()?;
        let mut variables = Variables::new();
        for symbol in symbols.iter().filter(|symbol| symbol.st_type() == STT_OBJECT) {
            let name = CStr::from_bytes_until_nul(first.get(strings + symbol.st_name..)?).ok()?;
            variables.insert(name.into(), base + symbol.st_value);
        }

        let mut kernels = BTreeMap::new();
        for note in of_kind(PT_NOTE).flat_map(|segment| metadata_notes(&contents(segment))) {
            for kernel in rmp_serde::from_slice::<Metadata>(&note).ok()?.kernels {
                kernels.insert(variables.remove(&CString::new(&*kernel.descriptor).ok()?)?, kernel);
            }
        }
        Some(Self { base, first_segment: first, kernels, variables })
    }
}

fn metadata_notes(mut notes: &[u8]) -> Vec<Vec<u8>> {
    let mut found = Vec::new();
    while let [Some(name_len), Some(len), Some(kind)] = [0, 4, 8].map(|offset| int(notes, offset)) {
        let start = 12 + name_len.next_multiple_of(4);
        found.extend(
            notes.get(start..start + len).filter(|_| kind == METADATA_NOTE as usize).map(Vec::from),
        );
        notes = notes.get(start + len.next_multiple_of(4)..).unwrap_or_default();
    }
    found
}

fn int(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}
