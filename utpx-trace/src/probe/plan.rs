//! Turns a row of the API table into instructions for the probes. `decode` reads the words back in
//! the order that they are given here.

use utpx_common::api::{Arg, Direction, Op, Symbol, Teardown};
use utpx_common::event::{Source, Spec};

use super::Returns;

/// `None` for a symbol that the report has no use for.
pub fn spec(symbol: &Symbol, returns: Returns) -> Option<Spec> {
    const SEND: u32 = Spec::SEND_CALL;
    let mut spec = match *symbol.op {
        Op::Alloc { out, size, .. } => new(SEND, &[arg(size)], &[output(out)]),
        Op::AllocPitched { out, pitch_out, height } => {
            new(SEND, &[output(pitch_out), arg(height)], &[output(out)])
        }
        Op::Free { pointer, .. } | Op::Unmap { pointer, size: None } => {
            new(SEND, &[], &[arg(pointer)])
        }
        Op::Map { pointer, size, .. } | Op::Unmap { pointer, size: Some(size) } => {
            new(SEND, &[arg(size)], &[arg(pointer)])
        }
        Op::Copy { direction: Direction::Unified | Direction::Kind(_), dst, src, size, .. } => {
            new(SEND, &[arg(size)], &[dst, src].map(|end| end.map(arg).unwrap_or_default()))
        }
        Op::Copy { size, .. } | Op::Advise { size, .. } => new(0, &[arg(size)], &[]),
        Op::CopyShaped { shape, params, .. } => {
            let wide = |offset| Source { kind: Source::FIELD_64, arg: params, offset };
            let narrow = |offset| Source { kind: Source::FIELD_32, arg: params, offset };
            let depth = shape.depth.map(wide).unwrap_or_default();
            let ends = [&shape.dst, &shape.src].map(|e| [narrow(e.memory_type), wide(e.device)]);
            new(SEND, &[wide(shape.width), wide(shape.height), depth], ends.as_flattened())
        }
        Op::CopyBatch { dsts, srcs, sizes, count, .. } => {
            new(Spec::SEND_BATCH, &[], &[dsts, srcs, sizes, count].map(arg))
        }
        Op::Memset { element, count, rows, .. } => {
            let rows = rows.map(|rows| arg(rows.count)).unwrap_or_default();
            Spec { scale: element.into(), ..new(0, &[arg(count), rows], &[]) }
        }
        Op::Launch { kernel, .. } => new(Spec::LAUNCH, &[], &[arg(kernel)]),
        Op::LaunchIndirect | Op::GraphLaunch { .. } => new(Spec::LAUNCH, &[], &[]),
        Op::Prefetch { size, .. } => new(SEND, &[arg(size)], &[]),
        Op::HintBatch { prefetch: true, .. } => new(SEND, &[], &[]),
        Op::KernelByName { out, name, .. } => new(Spec::SEND_NAME, &[], &[output(out), arg(name)]),
        Op::KernelByHandle { out, kernel } => new(SEND, &[], &[output(out), arg(kernel)]),
        Op::Unload | Op::Teardown(Teardown::Release) => new(Spec::UNLOAD, &[], &[]),
        Op::Teardown(Teardown::Context | Teardown::Reset) => new(Spec::UNLOAD | SEND, &[], &[]),
        Op::Wait | Op::HintBatch { prefetch: false, .. } => new(0, &[], &[]),
        _ if crate::model::is_unmeasured_copy(symbol) => new(0, &[], &[]),
        _ => return None,
    };
    if returns == Returns::All || (returns == Returns::ExceptLaunches && !spec.has(Spec::LAUNCH)) {
        spec.flags |= Spec::RETURNS;
    }
    Some(spec)
}

fn new(flags: u32, factors: &[Source], words: &[Source]) -> Spec {
    let mut spec = Spec { flags, scale: (!factors.is_empty()).into(), ..Spec::default() };
    spec.factors[..factors.len()].copy_from_slice(factors);
    spec.words[..words.len()].copy_from_slice(words);
    spec
}

fn arg(arg: Arg) -> Source {
    Source { kind: Source::ARG, arg, offset: 0 }
}

/// What the call stored through the argument.
fn output(arg: Arg) -> Source {
    Source { kind: Source::FIELD_64, arg, offset: 0 }
}

#[cfg(test)]
mod tests {
    use utpx_common::api::SYMBOLS;
    use utpx_common::event::SAVED_ARGS;

    use super::*;

    #[test]
    fn the_probes_keep_every_argument_that_the_table_needs() {
        for symbol in &SYMBOLS {
            let spec = spec(symbol, Returns::All).unwrap_or_default();
            for source in spec.factors.iter().chain(&spec.words) {
                assert!(usize::from(source.arg) < SAVED_ARGS, "{}", symbol.name);
            }
        }
    }

    #[test]
    fn a_launch_gets_a_return_probe_only_on_request() {
        let watched = |name, returns| {
            let symbol = SYMBOLS.iter().find(|symbol| symbol.name == name).unwrap();
            spec(symbol, returns).unwrap().has(Spec::RETURNS)
        };
        assert!(!watched("cuLaunchKernel", Returns::ExceptLaunches));
        assert!(watched("cuLaunchKernel", Returns::All));
        assert!(watched("cuMemAlloc_v2", Returns::ExceptLaunches));
        assert!(!watched("cuMemAlloc_v2", Returns::None));
    }
}
