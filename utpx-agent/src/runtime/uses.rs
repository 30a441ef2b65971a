//! The long tail of calls that give the GPU an address: textures, tensor maps, stream memory
//! operations and more. They are not decoded in full: any word of theirs that lies in the arena is
//! taken for a pointer, and the call is treated as a kernel that gets those.

use utpx_common::api::{Arg, Operand, Place, When};
use utpx_mirror::Work;

use super::ffi::Code;
use super::forward;
use super::session::{Admitted, Session};
use crate::hook::{Call, Staged};

/// More elements than this in an array are the driver's to refuse.
const MAX_ELEMENTS: u32 = 1 << 20;

/// The words of one operand, and where they go back into the call.
enum Words {
    Pointer(Arg),
    Copied(Arg, Staged),
    /// Reached through a second pointer, so there is no argument to replace.
    Nested(Staged),
}

pub fn run(
    session: &Session,
    call: &mut Call,
    operands: &[Operand],
    when: When,
) -> Result<(), Code> {
    let mut operands: Vec<_> =
        operands.iter().filter_map(|operand| read(session, call, *operand)).collect();
    let mut addresses = Vec::new();
    for words in &mut operands {
        // Even if it names no mirror, it may lie in a closed block.
        if let Words::Copied(arg, staged) = words
            && session.in_arena(call.word(*arg)).is_some()
        {
            call.set_word(*arg, staged.address());
        }
        let all = match &*words {
            Words::Pointer(arg) => &[call.word(*arg)],
            Words::Copied(_, staged) | Words::Nested(staged) => staged.words(),
        };
        if matches!(words, Words::Nested(_)) && session.rewrites() {
            session.note_stored_pointers(all)?;
        }
        addresses.extend(all.iter().filter_map(|word| session.in_arena(*word)));
    }
    if addresses.is_empty() {
        return forward(call);
    }

    let work = Work::Kernel(&addresses);
    let stream = match when {
        When::DefaultStream => None,
        When::InStream(arg) => Some(arg),
        When::Later => {
            session.expose(work, |admitted| translate(&mut operands, call, admitted))?;
            return forward(call);
        }
    };
    session.transfer(work, call, stream, |call, admitted| translate(&mut operands, call, admitted))
}

fn read(session: &Session, call: &Call, operand: Operand) -> Option<Words> {
    Some(match operand {
        Operand::Pointer(arg) => Words::Pointer(arg),
        Operand::Struct { arg, size } => Words::Copied(arg, call.pointer(arg)?.stage(size.into())),
        Operand::Grown { arg, size, max } => {
            let pointer = call.pointer(arg)?;
            // The library reads only its own version's bytes, so any beyond those do no harm.
            let whole =
                session.in_arena(call.word(arg)).is_some() || pointer.is_readable(max.into());
            Words::Copied(arg, pointer.stage(if whole { max } else { size }.into()))
        }
        Operand::Array { array, count, stride } => {
            let count = Some(call.word_at(count)? as u32).filter(|count| *count <= MAX_ELEMENTS)?;
            let staged = call.pointer_at(array)?.stage(count as usize * usize::from(stride));
            match array {
                Place::Arg(arg) => Words::Copied(arg, staged),
                Place::Field { .. } => Words::Nested(staged),
            }
        }
    })
}

fn translate(operands: &mut [Words], call: &mut Call, admitted: &Admitted<'_>) {
    for words in operands {
        match words {
            Words::Pointer(arg) => call.set_word(*arg, admitted.translate(call.word(*arg))),
            Words::Copied(arg, staged) => {
                staged.words_mut().iter_mut().for_each(|word| *word = admitted.translate(*word));
                call.set_word(*arg, staged.address());
            }
            Words::Nested(_) => {}
        }
    }
}
