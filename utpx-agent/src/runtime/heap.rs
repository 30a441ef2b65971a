//! Blocks of the program's heap that the mirror holds in place of the C library.
//!
//! They are mirrored like managed memory, but are not the GPU library's: it cannot free them, they
//! outlive its contexts, and freeing one waits for no kernel.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, RwLock, RwLockWriteGuard};

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{Access, GRANULE};

use super::calls::managed;
use super::engine::in_host_function;
use super::{MirrorEngine, Runtime};
use crate::{boundary, state, sys};

/// No address outside these two bounds is a block's. Assembly code reads them.
pub static BOUNDS: [AtomicU64; 2] = [AtomicU64::new(u64::MAX), AtomicU64::new(0)];

/// Beyond this many bytes of deferred frees, a free does wait for the GPU.
const MAX_DEFERRED: u64 = 1 << 30;

/// The first library that has made some of the program's plain memory accessible to a GPU.
static OWNER: OnceLock<&Runtime> = OnceLock::new();
static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks { live: BTreeMap::new(), deferred: Vec::new() });
/// Held shared while the mirror has a block that `BLOCKS` lacks. Only a teardown waits for it.
static CHANGING: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy)]
struct Block {
    span: Span,
    /// Whether the program has pinned it, with `hipHostRegister`.
    is_registered: bool,
}

struct Blocks {
    /// By their starts.
    live: BTreeMap<HostAddr, Block>,
    /// Those that the program has freed, and the mirror has not.
    deferred: Vec<Span>,
}

impl Blocks {
    fn at(&mut self, addr: HostAddr) -> Option<&mut Block> {
        self.live.range_mut(..=addr).next_back().map(|it| it.1).filter(|it| it.span.contains(addr))
    }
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
    let _changing = CHANGING.try_read().ok()?;
    let start = managed::mirror_heap_block(runtime, len)?;
    let arena = engine()?.mirror().arena();
    BOUNDS[0].store(arena.start.0, Ordering::SeqCst);
    BOUNDS[1].store(arena.end.0, Ordering::SeqCst);
    blocks().live.insert(start, Block { span: Span::at(start, len), is_registered: false });
    static FIRST: Once = Once::new();
    FIRST.call_once(|| sys::at_exit(fetch_at_exit));
    Some(start)
}

/// The block that `address` points into. For an address outside the arena, this takes no lock.
pub fn find(address: u64) -> Option<Span> {
    let addr = engine()?.in_arena(address)?;
    blocks().at(addr).map(|block| block.span)
}

/// Whether `engine` has ever had a block.
pub(super) fn is_in(engine: &MirrorEngine) -> bool {
    BOUNDS[0].load(Ordering::Relaxed) == engine.mirror().arena().start.0
}

/// Returns whether `address` points into a block.
pub(super) fn set_registered(address: u64, is_registered: bool) -> bool {
    let Some(addr) = engine().and_then(|engine| engine.in_arena(address)) else { return false };
    blocks().at(addr).map(|block| block.is_registered = is_registered).is_some()
}

/// Whether `addr` points into a block that would be pageable memory without the agent.
pub(super) fn is_pageable(addr: HostAddr) -> bool {
    blocks().at(addr).is_some_and(|block| !block.is_registered)
}

pub fn live_bytes() -> u64 {
    blocks().live.values().map(|block| block.span.len()).sum()
}

/// Keeps other threads out of the list of blocks, so that a forked child can still free them.
pub struct ForkGuard(
    #[expect(dead_code, reason = "held for the lock")] MutexGuard<'static, Blocks>,
);

pub fn lock_for_fork() -> ForkGuard {
    ForkGuard(blocks())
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
        let Some(block) = blocks.live.remove(&start) else { return false };
        blocks.deferred.push(block.span);
        drop(blocks);
        if may_lock && !in_host_function() && !state::is_exiting() {
            free_deferred();
        }
        true
    })
}

/// The mirror's own free waits for the GPU, and a kernel may be waiting for this thread.
fn free_deferred() {
    let Some((engine, _changing)) = engine().zip(CHANGING.try_read().ok()) else { return };
    let due = std::mem::take(&mut blocks().deferred);
    let must_wait = due.iter().map(|block| block.len()).sum::<u64>() > MAX_DEFERRED;
    for block in due {
        // An error is from the program's earlier work, and shows in its next GPU call.
        if must_wait {
            _ = engine.free(block.start);
        } else if engine.free_if_idle(block.start) == Ok(false) {
            blocks().deferred.push(block);
        }
    }
}

/// Destructors and stdio may use the heap after the GPU library has shut down.
extern "C" fn fetch_at_exit() {
    let Some(engine) = engine().filter(|_| boundary::is_program()) else { return };
    boundary::enter(|| {
        if !in_host_function() {
            let starts: Vec<_> = blocks().live.keys().copied().collect();
            starts.into_iter().for_each(|it| _ = engine.mirror().hold(it, None, Access::Write));
        }
    });
}

/// While this lasts, the mirror gains and loses no block.
pub(super) struct Frozen(
    #[expect(dead_code, reason = "held for the lock")] RwLockWriteGuard<'static, ()>,
);

pub(super) fn freeze() -> Frozen {
    Frozen(CHANGING.write().expect("a panic ends the process"))
}

impl Frozen {
    /// The blocks that `engine` holds, whether or not the program has freed them.
    pub(super) fn held_by(&self, engine: &MirrorEngine) -> Vec<Span> {
        let blocks = blocks();
        let all = blocks.live.values().map(|it| it.span).chain(blocks.deferred.iter().copied());
        all.filter(|block| engine.mirror().arena().covers(*block)).collect()
    }
}
