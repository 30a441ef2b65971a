//! Picks the advice that the verdict needs out of what may be two calls for every `malloc`.

use crate::event::{GRANT_ACCESS, MIN_GRANTED_BYTES, REVOKE_ACCESS, Spec};
use crate::maps::GRANTED;
use crate::operand::value;
use crate::process::Caller;

/// Whether the call is one that [`Spec::SEND_ACCESS`] asks for. A revocation need not give the
/// range's size, so the large ranges are remembered.
#[inline(always)]
pub fn changes_access(caller: &Caller, spec: &Spec, args: &[u64]) -> bool {
    spec.has(Spec::SEND_ACCESS) && record(caller, spec, args) == Some(true)
}

#[inline(always)]
fn record(caller: &Caller, spec: &Spec, args: &[u64]) -> Option<bool> {
    let range = caller.key(value(spec.words[0], args)?);
    Some(match value(spec.words[1], args)? as u32 {
        GRANT_ACCESS if value(spec.factors[0], args)? >= MIN_GRANTED_BYTES => {
            let _ = GRANTED.insert(range, 0, 0);
            true
        }
        REVOKE_ACCESS => GRANTED.remove(range).is_ok(),
        _ => false,
    })
}
