//! The parser on what the real compilers emit, on hand-built images, and on damaged ones.

mod bounds;
mod build;
mod compiled;
mod containers;
mod corruption;
mod invariants;
mod layouts;
mod peak;

use utpx_codeobject::{CodeObject, Error, code_objects, image_len};

e2e::main!();

/// Every code object in `input`, all of which must be valid.
#[track_caller]
fn parse_all(input: &[u8]) -> Vec<CodeObject> {
    code_objects(input).unwrap().collect::<Result<_, _>>().unwrap()
}

/// One line for each step of a walk: the unit and target, or why it was skipped.
#[track_caller]
fn outline(input: &[u8]) -> Vec<String> {
    let line = |object: CodeObject| format!("{} {}", object.unit, object.target);
    code_objects(input).unwrap().map(|step| step.map_or_else(|e| e.to_string(), line)).collect()
}

/// The first error on the way to the code objects in `input`.
#[track_caller]
fn first_error(input: &[u8]) -> Error {
    match code_objects(input) {
        Ok(mut walk) => walk.find_map(Result::err).expect("the input is bad").error,
        Err(error) => error,
    }
}

/// Measures a valid image, and panics where the same read of real memory could crash.
fn measure(image: &[u8]) -> Result<usize, Error> {
    image_len(|offset, len| Some(&image[offset..offset + len]))
}
