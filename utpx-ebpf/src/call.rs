//! What happens when a call starts and when it returns.
//!
//! A call made from inside another that has a return probe is the library's own, and is not
//! counted.

use crate::event::{Call, Kernel, Key, Pending, Source, Spec};
use crate::maps::{self, KERNELS, PENDING, SPECS, Shared, field};
use crate::operand::{bytes, value};
use crate::process::Caller;
use crate::send;
use crate::sys::{self, Registers};

#[inline(always)]
pub fn enter(registers: &Registers) -> Option<()> {
    let caller = Caller::current(1)?;
    let thread = caller.key(sys::thread().into());
    let stack = registers.stack();
    if maps::pending(&thread).is_some_and(|outer| encloses(&outer, stack)) {
        return None;
    }

    let symbol = registers.cookie();
    let spec = SPECS.get(symbol)?;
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
    if spec.has(Spec::RETURNS | Spec::SEND_ALWAYS) {
        let (return_address, args) = registers.saved();
        let call =
            Pending { symbol: symbol.into(), stack, entered: sys::now(), return_address, args };
        if !spec.has(Spec::RETURNS) {
            send::call(&caller, spec, &call, Call::NO_STATUS, registers.base());
        } else if PENDING.insert(thread, call, 0).is_err() {
            caller.lose_update();
        }
    }
    Some(())
}

#[inline(always)]
pub fn leave(registers: &Registers) -> Option<()> {
    let caller = Caller::current(0)?;
    let thread = caller.key(sys::thread().into());
    // Only the call that was entered here returns to this stack address; inner ones are deeper.
    let call = maps::pending(&thread).filter(|call| registers.stack() == call.stack + 8)?;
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

/// Whether `outer` is still running, and made the call that has `stack`.
///
/// A call that was left by `longjmp` or an exception never returns, and must not hide later ones.
/// While a call runs, its return address is the kernel's trampoline, which starts a page.
#[inline(always)]
fn encloses(outer: &Pending, stack: u64) -> bool {
    stack <= outer.stack
        && sys::read_u64(outer.stack).is_some_and(|to| to != 0 && to.is_multiple_of(4096))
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
