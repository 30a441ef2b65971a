//! The physical memory behind `cuMemCreate`'s handles, and where it is mapped.
//!
//! A block lives until every reference to its handle is released and its last mapping is gone. It
//! is counted once, however often it is mapped.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use utpx_common::api::Memory;

use super::sites::{NewAllocation, Sites};

struct Block {
    /// `None` for a handle that stands for memory which is counted elsewhere.
    site: Option<usize>,
    bytes: u64,
    time: u64,
    references: u64,
    mappings: u64,
}

/// A block that counts towards this process's memory.
pub struct CountedBlock {
    /// Its lowest address, if it is mapped.
    pub address: Option<u64>,
    pub bytes: u64,
    pub time: u64,
    pub site: usize,
}

struct Mapping {
    block: BlockId,
    bytes: u64,
    time: u64,
}

/// Unlike a handle, it is never reused.
type BlockId = u64;

#[derive(Default)]
pub struct Blocks {
    blocks: BTreeMap<BlockId, Block>,
    created: u64,
    /// The handles that still have references.
    handles: HashMap<u64, BlockId>,
    /// No two overlap.
    mappings: BTreeMap<u64, Mapping>,
}

impl Blocks {
    pub fn entries(&self) -> usize {
        self.blocks.len() + self.mappings.len()
    }

    pub fn knows(&self, handle: u64) -> bool {
        self.handles.contains_key(&handle)
    }

    pub fn create(&mut self, handle: u64, request: &NewAllocation, sites: &mut Sites) {
        self.import(handle, request.time, sites);
        self.change(self.created, sites, |block, sites| {
            (block.site, block.bytes) = (Some(sites.add(request)), request.bytes);
        });
    }

    pub fn import(&mut self, handle: u64, time: u64, sites: &mut Sites) {
        self.created += 1;
        let block = Block { site: None, bytes: 0, time, references: 1, mappings: 0 };
        self.blocks.insert(self.created, block);
        // The handle has been released, though that is not reported yet or never will be.
        if let Some(earlier) = self.handles.insert(handle, self.created) {
            self.change(earlier, sites, |block, _| block.references = 0);
        }
    }

    /// The program got another reference to the block that is mapped at `address`.
    pub fn retain(&mut self, handle: u64, address: u64, sites: &mut Sites) {
        let mapped = self.mapping_at(address).map(|(_, mapping)| mapping.block);
        let Some(id) = mapped.or(self.handles.get(&handle).copied()) else { return };
        self.change(id, sites, |block, _| block.references += 1);
        if let Some(earlier) = self.handles.insert(handle, id).filter(|&earlier| earlier != id) {
            self.change(earlier, sites, |block, _| block.references = 0);
        }
    }

    /// The call began at `entered`.
    pub fn release(&mut self, handle: u64, entered: u64, sites: &mut Sites) {
        let Some(&id) = self.handles.get(&handle) else { return };
        let mut is_referenced = false;
        self.change(id, sites, |block, _| {
            block.references = block.references.saturating_sub((block.time <= entered).into());
            is_referenced = block.references != 0;
        });
        if !is_referenced {
            self.handles.remove(&handle);
        }
    }

    /// Nothing else may be mapped in `range`.
    pub fn map(&mut self, handle: u64, range: Range<u64>, time: u64, sites: &mut Sites) {
        let Some(&block) = self.handles.get(&handle) else { return };
        self.change(block, sites, |block, _| block.mappings += 1);
        self.mappings.insert(range.start, Mapping { block, bytes: range.end - range.start, time });
    }

    /// Removes the mappings that start in `range` and were made by `time`. Returns whether there
    /// were any.
    pub fn unmap(&mut self, range: Range<u64>, time: u64, sites: &mut Sites) -> bool {
        let ended: Vec<_> = self.mappings.extract_if(range, |_, it| it.time <= time).collect();
        for (_, mapping) in &ended {
            self.change(mapping.block, sites, |block, _| block.mappings -= 1);
        }
        !ended.is_empty()
    }

    /// Removes every mapping that overlaps `range`.
    pub fn evict_overlapping(&mut self, range: Range<u64>, sites: &mut Sites) {
        let start = self.mapping_at(range.start).map_or(range.start, |(start, _)| start);
        self.unmap(start..range.end, u64::MAX, sites);
    }

    pub fn clear(&mut self, sites: &mut Sites) {
        for block in std::mem::take(self).blocks.into_values() {
            block.end(sites);
        }
    }

    pub fn memory_at(&self, address: u64, sites: &Sites) -> Option<Memory> {
        let block = self.blocks.get(&self.mapping_at(address)?.1.block)?;
        Some(block.site.map_or(Memory::Device, |site| sites.origin(site).memory))
    }

    pub fn counted(&self) -> impl Iterator<Item = CountedBlock> {
        let lowest: HashMap<_, _> =
            self.mappings.iter().rev().map(|(&address, it)| (it.block, address)).collect();
        self.blocks.iter().filter_map(move |(id, &Block { site, bytes, time, .. })| {
            Some(CountedBlock { address: lowest.get(id).copied(), bytes, time, site: site? })
        })
    }

    fn mapping_at(&self, address: u64) -> Option<(u64, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.bytes).then_some((start, mapping))
    }

    /// Applies `how`, then frees the block if it has no reference and no mapping.
    fn change(&mut self, id: BlockId, sites: &mut Sites, how: impl FnOnce(&mut Block, &mut Sites)) {
        let Some(block) = self.blocks.get_mut(&id) else { return };
        how(block, sites);
        if (block.references, block.mappings) == (0, 0) {
            block.end(sites);
            self.blocks.remove(&id);
        }
    }
}

impl Block {
    fn end(&self, sites: &mut Sites) {
        if let Some(site) = self.site {
            sites.remove(site, self.bytes);
        }
    }
}
