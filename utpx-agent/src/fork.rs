//! What a forked child has of managed memory: a copy of as much as the mirror can give it, and a
//! message if it touches the rest.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Once;

use crate::addr::{HostAddr, Span};
use crate::{access, hook, lifecycle, pages, sys};

#[derive(Default)]
struct Inherited {
    arenas: Vec<Span>,
    copies: Vec<(HostAddr, Vec<u64>)>,
}

thread_local! {
    /// While this thread forks. To register a destructor would take the loader's lock.
    static INHERITED: ManuallyDrop<Cell<Option<Inherited>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

pub fn prepare() {
    static DONE: Once = Once::new();
    DONE.call_once(|| sys::around_fork(before, in_parent, in_child));
}

extern "C" fn before() {
    let is_program = hook::is_program();
    hook::shielded(|| {
        // Otherwise this thread may have the gate, or be what its holder waits for.
        let may_copy = is_program && !access::in_host_function();
        let mut inherited = Inherited::default();
        for session in access::sessions() {
            inherited.arenas.push(session.mirror.arena());
            let copies = may_copy.then(|| lifecycle::unless_exiting(|| session.mirror.snapshot()));
            inherited.copies.extend(copies.flatten().into_iter().flatten());
        }
        INHERITED.with(|slot| slot.set(Some(inherited)));
    });
}

extern "C" fn in_parent() {
    hook::shielded(|| drop(INHERITED.with(|slot| slot.take())));
}

extern "C" fn in_child() {
    hook::shielded(|| {
        let Inherited { arenas, copies } = INHERITED.with(|slot| slot.take()).unwrap_or_default();
        copies.into_iter().for_each(|(start, words)| sys::map_copy(start.0, &words));
        pages::segv::explain_faults_in(arenas);
    });
}
