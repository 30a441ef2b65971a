//! Pitched memsets on memory that the agent has put on the host.
//!
//! HIP sets every row of its own managed memory, but only the first row of pinned host memory. So
//! there, each row gets a call of its own.

use utpx_common::api::{Arg, Op, Operand, Vendor};

use super::ffi::Code;
use super::unmirrored::Home;
use super::{Runtime, forward, query};
use crate::hook::Call;

/// Which words of a call describe the rows.
pub struct Rows {
    pointer: Arg,
    pitch: Arg,
    height: Arg,
    /// The rows that a slice has in all, and the number of slices.
    slices: Option<(Arg, Arg)>,
}

impl Rows {
    pub fn of(call: &Call) -> Option<Rows> {
        let symbol = Some(call.symbol()).filter(|symbol| symbol.vendor == Vendor::Hip)?;
        match *symbol.op {
            Op::Memset { pointer, rows: Some(rows), .. } => {
                Some(Rows { pointer, pitch: rows.pitch, height: rows.count, slices: None })
            }
            // A `hipPitchedPtr` (pointer, pitch, width, height), then a `hipExtent`.
            Op::Uses { operands: &[Operand::Pointer(at)], .. }
                if symbol.name.starts_with("hipMemset3D") =>
            {
                Some(Rows {
                    pointer: at,
                    pitch: at + 1,
                    height: at + 5,
                    slices: Some((at + 3, at + 6)),
                })
            }
            _ => None,
        }
    }

    /// `whole` makes the call as it is, which checks it and may demote its memory.
    pub fn set(
        &self,
        runtime: &Runtime,
        call: &mut Call,
        whole: impl FnOnce(&mut Call) -> Result<(), Code>,
    ) -> Result<(), Code> {
        let (start, pitch, height) =
            (call.word(self.pointer), call.word(self.pitch), call.word(self.height));
        whole(call)?;
        if !query::locate(runtime, start)
            .is_some_and(|it| matches!(it.home, Home::Pinned | Home::Demoted))
        {
            return Ok(());
        }
        let (slice_height, depth) =
            self.slices.map_or((0, 1), |(rows, depth)| (call.word(rows), call.word(depth)));
        call.set_word(self.height, 1);
        self.slices.inspect(|(_, depth)| call.set_word(*depth, 1));
        for row in
            (0..depth).flat_map(|slice| (0..height).map(move |row| slice * slice_height + row))
        {
            call.set_word(self.pointer, start + row * pitch);
            forward(call)?;
        }
        Ok(())
    }
}
