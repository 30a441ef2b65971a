//! Private copies of the other host memory that a call with GPU work names: see [`Staging`].
//!
//! The library gets such a call with the gate held, so its fault on a closed block would wait for
//! itself. A hold will not do, since the call's own work may need the same block.

use utpx_common::api::Staging;
use utpx_mirror::addr::Span;

use super::ffi::Code;
use super::session::Session;
use crate::hook::{Call, Staged};

/// An index that the library never stores: it has no such element, and means "none" by all ones.
const UNWRITTEN: u64 = u64::MAX - 1;

/// Runs `make` with copies in place of those of the row's pointers that are to mirrored memory.
pub fn around(
    session: &Session,
    call: &mut Call,
    make: impl FnOnce(&mut Call) -> Result<(), Code>,
) -> Result<(), Code> {
    let mut copies = Vec::new();
    for staging in call.symbol().staging {
        let (Staging::In { arg, .. } | Staging::Index(arg)) = *staging;
        let Some(pointer) = call.pointer(arg) else { continue };
        let start = session.in_arena(call.word(arg));
        let Some(allocation) = start.and_then(|start| session.mirror.find(start)) else { continue };
        let (mut copy, output) = match *staging {
            Staging::In { count, size, .. } => {
                let len = count.map_or(1, |count| call.word(count)).saturating_mul(size.into());
                // The library refuses a count that is too large before it reads that far.
                let span = Span::at(pointer.address(), len).clip(allocation.span);
                (pointer.stage(span.len() as usize), None)
            }
            Staging::Index(_) => (Staged::from_words(vec![UNWRITTEN]), Some(pointer)),
        };
        call.set_word(arg, copy.address());
        copies.push((copy, output));
    }
    let result = make(call);
    for (copy, output) in copies {
        if let Some(output) = output.filter(|_| copy.words()[0] != UNWRITTEN) {
            output.write(copy.words()[0]);
        }
    }
    result
}
