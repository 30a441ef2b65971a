//! Blocks of the program's heap that the mirror holds in place of the C library.
//!
//! They are mirrored like managed memory, but are not the GPU library's: it cannot free them, they
//! outlive its contexts, and freeing one waits for no kernel.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{Device, GRANULE};

use super::calls::managed;
use super::engine::in_host_function;
use super::{MirrorEngine, Runtime};
use crate::{boundary, state};

/// No address outside these two bounds is a block's. Assembly code reads them.
pub static BOUNDS: [AtomicU64; 2] = [AtomicU64::new(u64::MAX), AtomicU64::new(0)];

/// Beyond this many bytes of deferred frees, a free does wait for the GPU.
const MAX_DEFERRED: u64 = 1 << 30;

/// The first library that has made some of the program's plain memory accessible to a GPU.
static OWNER: OnceLock<&Runtime> = OnceLock::new();
static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks { live: BTreeMap::new(), deferred: Vec::new() });

struct Blocks {
    /// Each one's start and length.
    live: BTreeMap<HostAddr, u64>,
    /// Those that the program has freed, and the mirror has not.
    deferred: Vec<Span>,
}

fn blocks() -> MutexGuard<'static, Blocks> {
    BLOCKS.lock().expect("a panic ends the process")
}

fn engine() -> Option<&'static MirrorEngine> {
    OWNER.get()?.engine.get()
}

/// Until this is called, the library may still be starting, and must not be entered from `malloc`.
pub(super) fn note_granted_access(runtime: &'static Runtime) {
    OWNER.get_or_init(|| runtime);
}

/// `None` leaves the block to the C library. Call it inside `boundary::enter`.
pub fn allocate(alignment: u64, len: u64) -> Option<HostAddr> {
    let runtime = *OWNER.get().filter(|_| !in_host_function() && !state::is_exiting())?;
    if alignment > GRANULE {
        return None;
    }
    // A block of a granule or more starts on one.
    let len = if alignment > PAGE { len.max(GRANULE) } else { len };
    free_deferred();
    let start = managed::mirror_heap_block(runtime, len)?;
    let arena = engine()?.mirror().arena();
    BOUNDS[0].store(arena.start.0, Ordering::SeqCst);
    BOUNDS[1].store(arena.end.0, Ordering::SeqCst);
    blocks().live.insert(start, len);
    Some(start)
}

/// The block that `address` points into. For an address outside the arena, this takes no lock.
pub fn find(address: u64) -> Option<Span> {
    let addr = engine()?.in_arena(address)?;
    let block = blocks().live.range(..=addr).next_back().map(|(start, len)| Span::at(*start, *len));
    block.filter(|block| block.contains(addr))
}

/// Returns whether a block starts there.
pub fn free(start: HostAddr) -> bool {
    if find(start.0).is_none() {
        return false;
    }
    // The agent and the GPU library may hold the mirror's locks as they call `free`.
    let may_lock = boundary::is_program();
    boundary::enter(|| {
        let mut blocks = blocks();
        let Some(len) = blocks.live.remove(&start) else { return false };
        blocks.deferred.push(Span::at(start, len));
        drop(blocks);
        if may_lock && !in_host_function() && !state::is_exiting() {
            free_deferred();
        }
        true
    })
}

/// The mirror's own free waits for the GPU, and a kernel may be waiting for this thread.
fn free_deferred() {
    let bytes: u64 = blocks().deferred.iter().map(|block| block.len()).sum();
    let is_due = |it: &&MirrorEngine| bytes > MAX_DEFERRED || (bytes > 0 && !it.gpu().is_busy());
    if let Some(engine) = engine().filter(is_due) {
        let due = std::mem::take(&mut blocks().deferred);
        // An error is from the program's earlier work, and shows in its next GPU call.
        due.into_iter().for_each(|block| _ = engine.free(block.start));
    }
}

/// The blocks that `engine` holds, whether or not the program has freed them.
pub(super) fn held_by(engine: &MirrorEngine) -> Vec<Span> {
    let blocks = blocks();
    let live = blocks.live.iter().map(|(start, len)| Span::at(*start, *len));
    let all = live.chain(blocks.deferred.iter().copied());
    all.filter(|block| engine.mirror().arena().covers(*block)).collect()
}
