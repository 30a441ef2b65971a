//! Bounce buffers for the other host memory that a call with GPU work names: see [`Staging`].
//!
//! The library gets such a call under the submission lock, so its fault on a protected page would
//! deadlock. A hold is no answer, since the call's own work may need the same page.

use utpx_common::api::Staging;

use crate::hook::{BounceBuffer, Call};
use crate::runtime::MirrorEngine;
use crate::runtime::ffi::Code;

/// An index that the library never stores: it has no such element, and all ones means "none".
const UNWRITTEN: u64 = u64::MAX - 1;

/// Runs `make` with a bounce buffer for each of the row's staged pointers that is to a mirror.
pub fn around(
    engine: &MirrorEngine,
    call: &Call,
    make: impl FnOnce(&Call) -> Result<(), Code>,
) -> Result<(), Code> {
    let stage = |staging: &Staging| {
        let (Staging::In { arg, .. } | Staging::Index(arg)) = *staging;
        let start = engine.in_arena(call.word(arg))?;
        let rest = engine.mirror().find(start)?.span.end - start;
        Some(match staging {
            // The library refuses a count that is too large before it reads that far.
            Staging::In { .. } => (arg, call.input(arg)?.truncate(rest as usize).to_buffer(), None),
            Staging::Index(_) => (arg, BounceBuffer::from_words(vec![UNWRITTEN]), call.output(arg)),
        })
    };
    let mut staged: Vec<_> = call.symbol().staging.iter().filter_map(stage).collect();
    let mut call = call.clone();
    for (arg, buffer, _) in &mut staged {
        call.substitute(*arg, buffer);
    }
    let result = make(&call);
    for (_, buffer, out) in staged {
        if let Some(out) = out.filter(|_| buffer.words()[0] != UNWRITTEN) {
            out.write(buffer.words()[0]);
        }
    }
    result
}
