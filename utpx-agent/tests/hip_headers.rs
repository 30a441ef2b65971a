//! Checks the API table and the agent's constants against HIP's headers.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use rocm::Stack;
use utpx_common::api::{
    Arg, Awaited, Direction, MAX_ARGS, Module, Op, Operand, Place, SYMBOLS, Vendor, When,
};

e2e::main!();

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hip_assumptions.c");

/// What a word of a call must be.
#[derive(Clone, Copy, Debug)]
enum Role {
    Pointer,
    Size,
    Stream,
    CopyKind,
    /// An array of pointers, or where one is stored.
    Pointers,
    Name,
}

impl Role {
    fn fits(self, declared: &str) -> bool {
        match self {
            Role::Pointer => {
                declared.ends_with('*')
                    || [
                        "hipDeviceptr_t",
                        "hipFunction_t",
                        "hipModule_t",
                        "hipLibrary_t",
                        "hipPitchedPtr",
                    ]
                    .contains(&declared)
            }
            Role::Size => ["size_t", "hipExtent"].contains(&declared),
            Role::Stream => declared == "hipStream_t",
            Role::CopyKind => declared == "hipMemcpyKind",
            Role::Pointers => {
                declared.ends_with("**")
                    || declared.ends_with("_t *")
                    || declared == "hipPitchedPtr *"
            }
            Role::Name => declared == "const char *",
        }
    }
}

fn roles(op: &Op) -> Vec<(Option<Arg>, Role)> {
    use Role::*;
    let each = |args: &[Arg], role| args.iter().map(|arg| (Some(*arg), role)).collect::<Vec<_>>();
    let copy = |direction, dst, src, stream| {
        let kind = if let Direction::Kind(arg) = direction { Some(arg) } else { None };
        vec![(kind, CopyKind), (dst, Pointer), (src, Pointer), (stream, Stream)]
    };
    match *op {
        Op::Alloc { out, size, .. } => [each(&[out], Pointers), each(&[size], Size)].concat(),
        Op::AllocPitched { out, pitch_out, width, height } => {
            [each(&[out, pitch_out], Pointers), each(&[width, height], Size)].concat()
        }
        Op::AllocVolume { out, width, height, depth } => {
            [each(&[out], Pointers), each(&[width, height, depth], Size)].concat()
        }
        Op::Free { pointer, .. } => each(&[pointer], Pointer),
        Op::Unmap { pointer, size } => vec![(Some(pointer), Pointer), (size, Size)],
        Op::Map { pointer, size, .. } | Op::Advise { pointer, size, .. } => {
            [each(&[pointer], Pointer), each(&[size], Size)].concat()
        }
        Op::Prefetch { pointer, size, stream, .. } | Op::Attach { pointer, size, stream, .. } => {
            vec![(Some(pointer), Pointer), (Some(size), Size), (Some(stream), Stream)]
        }
        Op::Query { pointer, .. } => each(&[pointer], Pointer),
        Op::Copy { direction, dst, src, size, stream } => {
            [copy(direction, dst, src, stream), each(&[size], Size)].concat()
        }
        Op::CopyPitched { direction, dst, src, width, height, stream } => {
            [copy(direction, dst, src, stream), each(&[width, height], Size)].concat()
        }
        Op::Memset { pointer, count, rows, stream, .. } => {
            let sizes = [Some(count), rows.map(|rows| rows.pitch), rows.map(|rows| rows.count)];
            [&sizes.map(|arg| (arg, Size))[..], &[(Some(pointer), Pointer), (stream, Stream)]]
                .concat()
        }
        Op::Launch { kernel, stream: Place::Arg(stream), params, extra, .. } => {
            vec![
                (Some(kernel), Pointer),
                (Some(stream), Stream),
                (Some(params), Pointers),
                (extra, Pointers),
            ]
        }
        Op::Launch { kernel, params, extra, .. } => {
            vec![(Some(kernel), Pointer), (Some(params), Pointers), (extra, Pointers)]
        }
        Op::CopyBatch { dsts, srcs, sizes, count, stream } => [
            each(&[dsts, srcs, sizes], Pointers),
            vec![(Some(count), Size), (Some(stream), Stream)],
        ]
        .concat(),
        Op::GraphNode { params, .. } | Op::HostNode { params } => each(&[params], Pointer),
        Op::Load { out, module: Module::File(path) } => {
            vec![(Some(out), Pointers), (Some(path), Name)]
        }
        Op::Load { out, module: Module::Image(other) }
        | Op::KernelByHandle { out, kernel: other } => {
            vec![(Some(out), Pointers), (Some(other), Pointer)]
        }
        Op::KernelByName { out, module, name } => {
            vec![(Some(out), Pointers), (Some(module), Pointer), (Some(name), Name)]
        }
        Op::GraphLaunch { stream, .. }
        | Op::StreamDestroy { stream }
        | Op::BeginCapture { stream }
        | Op::HostFunction { stream, .. }
        | Op::Wait(Awaited::Stream(stream)) => each(&[stream], Stream),
        Op::Uses { operands, when } => {
            let pointers = operands.iter().flat_map(|operand| match *operand {
                Operand::Pointer(arg)
                | Operand::Struct { arg, .. }
                | Operand::Grown { arg, .. }
                | Operand::Array { array: arg, .. }
                | Operand::Operations(arg) => each(&[arg], Pointer),
                Operand::Volume(it) => {
                    let pitched_pointer = [it.pointer, it.rows.pitch, it.slice_height];
                    [each(&pitched_pointer, Pointer), each(&[it.rows.count, it.depth], Size)]
                        .concat()
                }
            });
            let stream = if let When::InStream(arg) = when { Some(arg) } else { None };
            pointers.chain([(stream, Stream)]).collect()
        }
        _ => Vec::new(),
    }
}

/// The type of each machine word of a call, by the System V rules.
fn words<'a>(parameters: impl Iterator<Item = &'a str>) -> HashMap<Arg, &'a str> {
    let (mut words, mut register, mut stack) = (HashMap::new(), 0, 6);
    for declared in parameters {
        let len = match declared {
            "dim3" => 2,
            "hipExtent" => 3,
            "hipPitchedPtr" => 4,
            _ => 1,
        };
        let next = if len <= 2 && register + len <= 6 { &mut register } else { &mut stack };
        words.extend((*next..*next + len).map(|word| (word, declared)));
        *next += len;
    }
    words
}

#[e2e::test]
fn the_table_and_the_constants_agree_with_the_headers() {
    // The ROCm 6 stack has no HIP headers of its own.
    for stack in Stack::tested().filter(|stack| *stack != Stack::Rocm6) {
        check_headers(&e2e::or_skip(stack.find()).hip_include_dir());
    }
}

fn check_headers(directory: &Path) {
    let listing = tempfile::NamedTempFile::new().unwrap();
    let mut compiler = Command::new("gcc");
    compiler.arg("-I").arg(directory);
    compiler.args(["-w", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", SOURCE, "-aux-info"]);
    let output = compiler.arg(listing.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    // Lines such as `/* file:1:NC */ extern hipError_t hipFree (void *);`.
    let listing =
        fs::read_to_string(listing.path()).unwrap().replace("struct ", "").replace("enum ", "");
    let declarations: HashMap<&str, &str> = (listing.lines())
        .filter_map(|line| {
            line.split_once("extern hipError_t ")?.1.strip_suffix(");")?.split_once(" (")
        })
        .collect();
    let mut checked = 0;
    for symbol in SYMBOLS.iter().filter(|symbol| symbol.vendor == Vendor::Hip) {
        let Some(parameters) = declarations.get(symbol.name.trim_end_matches("_spt")) else {
            continue;
        };
        let words = words(parameters.split(", "));
        let roles = roles(symbol.op);
        for (arg, role) in roles.iter().filter_map(|(arg, role)| Some(((*arg)?, *role))) {
            let declared = words.get(&arg).copied().unwrap_or("nothing");
            assert!(
                role.fits(declared),
                "word {arg} of {} is {declared}, not {role:?}",
                symbol.name
            );
        }
        // The agent dereferences these.
        for arg in (0..MAX_ARGS as Arg).filter(|arg| symbol.pointee(*arg).is_some()) {
            let declared = words.get(&arg).copied().unwrap_or("nothing");
            let is_function = ["hipHostFn_t", "hipStreamCallback_t"].contains(&declared);
            assert!(
                declared.ends_with('*') || is_function,
                "word {arg} of {} is {declared}",
                symbol.name
            );
        }
        // Work in a stream that the table does not know of would not be waited for.
        let queues = matches!(
            symbol.op,
            Op::Copy { .. } | Op::CopyPitched { .. } | Op::Memset { .. } | Op::Uses { .. }
        );
        let names_stream = roles.iter().any(|role| matches!(role, (Some(_), Role::Stream)));
        assert!(!queues || names_stream == parameters.contains("hipStream_t"), "{}", symbol.name);
        checked += 1;
    }
    assert!(checked >= 130, "the headers declare only {checked} of the table's functions");

    let mut checked = 0;
    for guard in Vendor::Hip.guards() {
        let Some(parameters) = declarations.get(guard.name.trim_end_matches("_spt")) else {
            continue;
        };
        let words = words(parameters.split(", "));
        for arg in guard.checks.iter().filter_map(|check| check.arg()) {
            let declared = words.get(&arg).copied().unwrap_or("nothing");
            assert!(Role::Pointer.fits(declared), "word {arg} of {} is {declared}", guard.name);
        }
        // A hook does not keep the registers that floats are passed in.
        assert!(words.values().all(|it| !["float", "double"].contains(it)), "{}", guard.name);
        checked += 1;
    }
    assert!(checked >= 170, "the headers declare only {checked} of the guarded functions");
}
