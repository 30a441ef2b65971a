//! Kernel metadata that no compiler here emits.

use serde_json::{Value, json};
use utpx_codeobject::limits::MAX_KERNARG_SIZE;
use utpx_codeobject::{ArgumentKind, CodeObject, Error};

use crate::build::{argument, code_object, kernel, metadata};
use crate::{first_error, parse_all};

fn parse(kernels: &[Value]) -> CodeObject {
    parse_all(&code_object(&[metadata(kernels)])).remove(0)
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

#[e2e::test]
fn names_and_unknown_kinds_are_kept() {
    let arguments = [
        with(argument(0, 4, "dynamic_shared_pointer"), ".name", "scratch"),
        argument(8, 8, "tensor_map"),
        argument(16, 8, "hidden_novelty"),
    ];
    let kernel = parse(&[kernel("k", 24, &arguments)]).kernels.remove(0);
    let found: Vec<_> = kernel.arguments.iter().map(|a| (a.name.as_deref(), &a.kind)).collect();
    let expected = [
        (Some("scratch"), &ArgumentKind::DynamicSharedPointer),
        (None, &ArgumentKind::Unknown("tensor_map".into())),
        (None, &ArgumentKind::Hidden("hidden_novelty".into())),
    ];
    assert_eq!(found, expected);
    assert_eq!(kernel.explicit_arguments().count(), 2);
}

#[e2e::test]
fn only_a_proof_makes_a_pointer_read_only() {
    let pointer = || argument(0, 8, "global_buffer");
    let declared = || with(pointer(), ".access", "read_only");
    for (argument, read_only) in [
        (with(pointer(), ".actual_access", "read_only"), true),
        (declared(), true),
        (with(declared(), ".actual_access", "read_write"), false),
        (with(pointer(), ".actual_access", "write_only"), false),
        (with(pointer(), ".is_const", true), false),
    ] {
        let object = parse(&[kernel("k", 8, std::slice::from_ref(&argument))]);
        let expected = ArgumentKind::Pointer { read_only };
        assert_eq!(object.kernels[0].arguments[0].kind, expected, "{argument}");
    }
}

#[e2e::test]
fn an_impossible_layout_rejects_its_kernel_alone() {
    let value = |offset, size| argument(offset, size, "by_value");
    for (size, arguments, reason) in [
        (16, vec![value(0, 8), value(7, 8)], "argument 1 starts before the previous one ends"),
        (16, vec![value(8, 8), value(0, 8)], "argument 1 starts before the previous one ends"),
        (16, vec![value(9, 8)], "argument 0 ends outside"),
        (16, vec![value(usize::MAX, 2)], "argument 0 ends outside"),
        (16, vec![argument(0, 4, "global_buffer")], "not eight bytes long"),
        (MAX_KERNARG_SIZE + 1, vec![], "over the limit"),
    ] {
        let object = parse(&[kernel("bad", size, &arguments), kernel("good", 8, &[value(0, 8)])]);
        let ([good], [bad]) = (&object.kernels[..], &object.rejected[..]) else {
            panic!("{object:?}")
        };
        assert_eq!((&*good.name, &*bad.name), ("good", "bad"));
        assert!(bad.error.to_string().contains(reason), "{}", bad.error);
    }
}

#[e2e::test]
fn a_kernel_may_leave_out_its_empty_argument_list() {
    let bare = json!({ ".name": "k", ".symbol": "k.kd", ".kernarg_segment_size": 0 });
    assert_eq!(parse(&[bare]).kernels[0].arguments, []);
}

#[e2e::test]
fn the_kernels_of_several_notes_are_joined() {
    let notes = ["one", "three"].map(|name| metadata(&[kernel(name, 0, &[])]));
    let kernels = parse_all(&code_object(&notes)).remove(0).kernels;
    assert_eq!(kernels.iter().map(|k| &k.name).collect::<Vec<_>>(), ["one", "three"]);
}

#[e2e::test]
fn an_object_without_metadata_is_corrupt() {
    assert!(matches!(first_error(&code_object(&[])), Error::Corrupt { .. }));
}
