//! Memory that is registered for RDMA. The adapter accesses it at any time, bypassing the page
//! tables, so it is demoted first.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem;

use nix::errno::Errno;

use crate::log::log;
use crate::next::Next;
use crate::runtime::access;
use crate::{boundary, state};

/// `IBV_REREG_MR_CHANGE_TRANSLATION`: without it, the address and the length mean nothing.
const CHANGES_RANGE: c_int = 1;
/// `IBV_REREG_MR_ERR_INPUT`: the old registration stands.
const NOT_CHANGED: c_int = -1;
const NO_REGION: u64 = 0;

macro_rules! exports {
    ($(
        $name:ident $symbol:literal @ $version:literal ($($arg:ident: $type:ty),+) -> $result:ty
            { $demoted:expr, or $failure:expr }
    )+) => {$(
        /// # Safety
        ///
        /// As for libibverbs' function.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($arg: $type),+) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),+) -> $result;
            static NEXT: Next = Next::new($symbol, Some($version));
            if !$demoted {
                Errno::ENOMEM.set();
                return $failure;
            }
            // A process has one libibverbs, so it does not matter who calls.
            let next = NEXT.called_from(0);
            // SAFETY: it has this signature, and gets the program's arguments.
            unsafe { mem::transmute::<u64, Function>(next)($($arg),+) }
        }
    )+};
}

exports! {
    ibv_reg_mr c"ibv_reg_mr" @ c"IBVERBS_1.1"
        (domain: u64, start: u64, len: u64, rights: c_int) -> u64
        { demote(start, len), or NO_REGION }
    ibv_reg_mr_iova c"ibv_reg_mr_iova" @ c"IBVERBS_1.7"
        (domain: u64, start: u64, len: u64, iova: u64, rights: c_int) -> u64
        { demote(start, len), or NO_REGION }
    ibv_reg_mr_iova2 c"ibv_reg_mr_iova2" @ c"IBVERBS_1.8"
        (domain: u64, start: u64, len: u64, iova: u64, rights: c_int) -> u64
        { demote(start, len), or NO_REGION }
    ibv_rereg_mr c"ibv_rereg_mr" @ c"IBVERBS_1.1"
        (region: u64, flags: c_int, domain: u64, start: u64, len: u64, rights: c_int) -> c_int
        { flags & CHANGES_RANGE == 0 || demote(start, len), or NOT_CHANGED }
}

/// Whether the range is now safe to register.
fn demote(start: u64, len: u64) -> bool {
    if !access::is_mirrored(start) || state::is_disabled() {
        return true;
    }
    boundary::enter(|| {
        let refuse = |code: &u32| {
            log!(
                Warn,
                "managed memory at {start:#x} cannot be demoted (GPU error {code}), so registering \
                 it for RDMA fails; use UTPX_MODE=HOST"
            );
        };
        access::demote(start, len, access::Reason::Rdma).inspect_err(refuse).is_ok()
    })
}
