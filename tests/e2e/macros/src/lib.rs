//! The `#[e2e::test]` attribute. Rust requires a crate of its own for it.

use proc_macro::TokenStream;

/// Adds a function to the tests that `e2e::main!` runs.
///
/// | Form | Meaning |
/// |---|---|
/// | `#[e2e::test]` | An ordinary test |
/// | `#[e2e::test(root)]` | It needs root |
/// | `#[e2e::test(hip)]` | It takes a `&Hip`, and becomes `NAME::rocm5`, and so on for each tested stack |
/// | `#[e2e::test(root, hip)]` | Both |
/// | `#[e2e::test(rocm7)]` | It takes a `&Hip`, and exists only when ROCm 7 is tested |
#[proc_macro_attribute]
pub fn test(options: TokenStream, function: TokenStream) -> TokenStream {
    let mut tokens = function.clone().into_iter().map(|token| token.to_string());
    let name = tokens.find(|token| token == "fn").and_then(|_| tokens.next());
    let name = name.expect("#[e2e::test] applies to a function");
    let registration = format!("::e2e::register!({name}: {options});");
    [function, registration.parse().expect("it is valid Rust")].into_iter().collect()
}
