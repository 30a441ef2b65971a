//! Turns a row of the API table into instructions for the probes. `decode` reads the words back in
//! the order that they are given here.

use utpx_common::api::{Arg, Direction, Op, Symbol, Teardown, Vendor};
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
        Op::AllocVolume { out, height, depth } => {
            let pitch = Source { offset: 8, ..output(out) };
            new(SEND, &[pitch, arg(height), arg(depth)], &[output(out)])
        }
        Op::Free { pointer, .. } | Op::Unmap { pointer, size: None } => {
            new(SEND, &[], &[arg(pointer)])
        }
        Op::Map { pointer, size, .. } | Op::Unmap { pointer, size: Some(size) } => {
            new(SEND, &[arg(size)], &[arg(pointer)])
        }
        Op::Copy {
            direction: how @ (Direction::Unified | Direction::Kind(_)),
            dst,
            src,
            size,
            ..
        } => new(SEND, &[arg(size)], &ends_and_kind(dst, src, how)),
        Op::CopyPitched { direction, dst, src, width, height, .. } => {
            new(SEND, &[arg(width), arg(height)], &ends_and_kind(dst, src, direction))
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
        Op::Launch { kernel, .. } => match symbol.vendor {
            Vendor::Cuda => new(Spec::LAUNCH | Spec::NAME_IN_HANDLE, &[], &[arg(kernel)]),
            Vendor::Hip | Vendor::Xpu => new(Spec::LAUNCH, &[], &[arg(kernel)]),
        },
        Op::LaunchIndirect | Op::GraphLaunch { .. } => new(Spec::LAUNCH, &[], &[]),
        Op::Prefetch { size, .. } => new(SEND, &[arg(size)], &[]),
        Op::HintBatch { prefetch: true, .. } => new(SEND, &[], &[]),
        Op::KernelByName { out, name, .. } => new(Spec::SEND_NAME, &[], &[output(out), arg(name)]),
        Op::KernelByHandle { out, kernel } => new(SEND, &[], &[output(out), arg(kernel)]),
        // Read at the return: until then the name may lie in a page that is not resident.
        Op::KernelRegister { kernel, name } => {
            new(Spec::SEND_NAME | Spec::NO_STATUS, &[], &[arg(kernel), arg(name)])
        }
        Op::Unregister => new(Spec::UNLOAD | Spec::NO_STATUS, &[], &[]),
        Op::Unload | Op::Teardown(Teardown::Release) => new(Spec::UNLOAD, &[], &[]),
        Op::Teardown(Teardown::Context | Teardown::Reset | Teardown::Current) => {
            new(Spec::UNLOAD | SEND, &[], &[])
        }
        Op::Wait | Op::Load { .. } | Op::HintBatch { prefetch: false, .. } => new(0, &[], &[]),
        _ if crate::model::is_unmeasured(symbol) => new(0, &[], &[]),
        _ => return None,
    };
    let watched = match returns {
        Returns::All => true,
        Returns::ExceptLaunches => !spec.has(Spec::LAUNCH) || may_call_exports(symbol),
        Returns::None => false,
    };
    if watched {
        spec.flags |= Spec::RETURNS;
    }
    Some(spec)
}

/// Whether a launch may be made through another function of the table, as `hipLaunchByPtr` is
/// through `hipModuleLaunchKernel`. Only a return probe tells that call from the program's next.
fn may_call_exports(launch: &Symbol) -> bool {
    launch.vendor == Vendor::Hip && *launch.op == Op::LaunchIndirect
}

fn ends_and_kind(dst: Option<Arg>, src: Option<Arg>, direction: Direction) -> [Source; 3] {
    let kind = if let Direction::Kind(kind) = direction { Some(kind) } else { None };
    [dst, src, kind].map(|word| word.map(arg).unwrap_or_default())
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
    use utpx_common::event::{REGISTER_ARGS, SAVED_ARGS};

    use super::*;

    #[test]
    fn the_probes_keep_every_argument_that_the_table_needs() {
        for symbol in &SYMBOLS {
            let spec = spec(symbol, Returns::All).unwrap_or_default();
            let kept = if spec.has(Spec::LAUNCH) { REGISTER_ARGS } else { SAVED_ARGS };
            for source in spec.factors.iter().chain(&spec.words) {
                assert!(usize::from(source.arg) < kept, "{}", symbol.name);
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
        assert!(!watched("hipLaunchKernel", Returns::ExceptLaunches));
    }

    #[test]
    fn a_name_is_sought_through_no_handle_but_nvidias() {
        for symbol in SYMBOLS.iter().filter(|symbol| matches!(symbol.op, Op::Launch { .. })) {
            let sought = spec(symbol, Returns::All).unwrap().has(Spec::NAME_IN_HANDLE);
            assert_eq!(sought, symbol.vendor == Vendor::Cuda, "{}", symbol.name);
        }
    }
}
