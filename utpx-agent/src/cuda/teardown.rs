//! The end of a context, which frees its managed allocations.

use utpx_common::api::Teardown;

use super::driver::{Code, Context};
use super::session::code_for;
use super::{Cuda, forward};
use crate::hook::Call;
use crate::lifecycle;

pub fn run(cuda: &Cuda, call: &Call, teardown: Teardown) -> Result<(), Code> {
    // At exit the pages stay as they are: a late destructor then reads its data or stops loudly,
    // where freed pages would give it zeros.
    if (cuda.session().is_none() && !cuda.pinned.is_used()) || lifecycle::is_exiting() {
        return forward(call);
    }
    let device = call.word(0) as i32;
    let context = match teardown {
        Teardown::Context => Some(Context(call.word(0))),
        Teardown::Reset | Teardown::Release => cuda.driver.active_primary(device),
    };
    let Some(context) = context else { return forward(call) };

    let mut result = Ok(());
    let mut end = || {
        cuda.layouts.clear();
        result = forward(call);
        let survives =
            teardown == Teardown::Release && cuda.driver.primary_is_active(device).unwrap_or(true);
        let ended = result.is_ok() && !survives;
        if ended {
            cuda.pinned.forget(context);
        }
        ended
    };
    match cuda.session().filter(|session| session.gpu.is_home(context)) {
        None => _ = end(),
        Some(session) => {
            let end_home = || end().then(|| session.gpu.forget_home()).is_some();
            session.mirror.during_teardown(end_home).map_err(code_for)?;
        }
    }
    result
}
