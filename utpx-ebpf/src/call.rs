//! What happens when a call starts and when it returns.
//!
//! A call made from inside another that has a return probe is the library's own, and is not
//! counted. Neither is one that a forwarder passes on.
//!
//! The kernel keeps a thread's real return addresses in one list, and takes them to be on one
//! stack. So where a call can decline its return probe, a thread has one at a time, and a process
//! that is seen to switch stacks gets no more.

use crate::event::{Call, Kernel, Key, Pending, ReturnFault, Source, Spec};
use crate::maps::{self, KERNELS, PENDING, SPECS, Shared, field};
use crate::operand::{bytes, value};
use crate::overlap::{self, Overlap};
use crate::process::Caller;
use crate::send;
use crate::sys::{self, Registers};

/// Returns `Some` if the call wants a return probe.
#[inline(always)]
pub fn enter(registers: &Registers, can_decline: bool) -> Option<()> {
    let caller = Caller::current(1)?;
    let thread = caller.key(sys::thread().into());
    let symbol = registers.symbol();
    let spec = SPECS.get(symbol)?;
    if let Some(pending) = maps::pending(&thread) {
        let overlap = overlap::of(&pending, registers, spec, can_decline);
        let has_arrived = pending.forwarder != 0 && !registers.is_in_forwarder();
        if overlap == Overlap::None || has_arrived {
            let _ = PENDING.remove(thread);
        }
        match overlap {
            Overlap::Nested => return None,
            Overlap::OtherStack if caller.stack_switches().add(1) == 0 => {
                send::return_fault(&caller, ReturnFault::SWITCHED, pending.symbol as u32);
            }
            _ => {}
        }
    }

    caller.count(symbol, Key::ENTERED, 0, 0);
    if spec.has(Spec::LAUNCH) {
        caller.launches().add(1);
        if spec.words[0].kind != Source::ABSENT {
            count_launch(&caller, spec, value(spec.words[0], &registers.args())?);
        }
    }
    if spec.has(Spec::UNLOAD) {
        caller.generation().add(1);
    }
    let is_watched = spec.has(Spec::RETURNS) && caller.stack_switches().get() == 0;
    if spec.has(Spec::RETURNS) && !is_watched {
        caller.lose_return();
    }
    let is_sent = !is_watched && spec.has(Spec::SEND_ALWAYS | Spec::SEND_UNWATCHED);
    let is_kept = is_watched || registers.is_in_forwarder();
    if is_sent || is_kept {
        let (return_address, args) = registers.saved();
        let call = Pending {
            symbol: symbol.into(),
            stack: registers.stack(),
            entered: sys::now(),
            return_address,
            forwarder: if is_watched { 0 } else { registers.instruction() },
            depth: registers.depth(),
            args,
        };
        if is_kept && PENDING.insert(thread, call, 0).is_err() {
            caller.lose_update();
            return None;
        }
        if is_sent {
            send::call(&caller, spec, &call, Call::NO_STATUS, registers.base());
        }
    }
    (is_watched && registers.depth() == 0).then_some(())
}

#[inline(always)]
pub fn leave(registers: &Registers) -> Option<()> {
    let caller = Caller::current(0)?;
    let thread = caller.key(sys::thread().into());
    let call = maps::pending(&thread).filter(|call| call.forwarder == 0)?;
    // Only the call that was entered here returns to this stack address; inner ones are deeper.
    if registers.stack() != call.stack + 8 {
        if overlap::is_misdirected(&call, registers) {
            send::return_fault(&caller, ReturnFault::MISDIRECTED, call.symbol as u32);
        }
        return None;
    }
    let _ = PENDING.remove(thread);

    let symbol = call.symbol as u32;
    let spec = SPECS.get(symbol)?;
    if spec.has(Spec::UNLOAD) {
        // Again, for a handle that another thread reused while the call ran.
        caller.generation().add(1);
    }
    let status = if spec.has(Spec::NO_STATUS) { 0 } else { registers.status() };
    let bytes = if status == 0 { bytes(spec, &call.args) } else { Some(0) };
    caller.count(symbol, status.into(), bytes.unwrap_or(0), sys::now() - call.entered);
    if spec.has(Spec::SEND_NAME) && status == 0 {
        match (value(spec.words[0], &call.args), value(spec.words[1], &call.args)) {
            (Some(handle), Some(name)) => send::lookup(&caller, handle, name),
            _ => caller.lose_operands(),
        }
    }
    if spec.has(Spec::SEND_ALWAYS) || (spec.has(Spec::SEND_CALL) && status == 0) {
        send::call(&caller, spec, &call, status.into(), registers.base());
    }
    if spec.has(Spec::SEND_BATCH) && status == 0 {
        let word = |index: usize| call.args.get(usize::from(spec.words[index].arg)).copied();
        send::batch(&caller, symbol, [word(0)?, word(1)?, word(2)?, word(3)?]);
    }
    Some(())
}

#[inline(always)]
fn count_launch(caller: &Caller, spec: &Spec, handle: u64) {
    let Some(kernel) = Shared::entry(&KERNELS, &caller.key(handle)) else {
        return caller.lose_update();
    };
    // Read before counting, so that among racing threads the first to count sends the name.
    let generation = caller.generation().get() + 1;
    let named = field!(Kernel, kernel, named_in).get() == generation;
    let earlier = field!(Kernel, kernel, launches).add(1);
    if !named && send::sighting(caller, spec, handle, earlier) {
        field!(Kernel, kernel, named_in).set(generation);
    }
}
