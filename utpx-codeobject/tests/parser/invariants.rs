//! What must hold for any input at all. The fuzz target uses this file too.

use utpx_codeobject::limits::{MAX_IMAGE_LEN, MAX_KERNARG_SIZE};
use utpx_codeobject::{ArgumentKind, Kernel, code_objects, fatbin_section, image_len, units};

/// Runs the parser over `input`, and returns how many code objects it accepted.
pub fn check(input: &[u8]) -> usize {
    let read = |offset: usize, len: usize| input.get(offset..offset + len);
    let measured = image_len(|offset, len| {
        assert!(offset + len <= MAX_IMAGE_LEN);
        read(offset, len)
    });
    assert!(measured.unwrap_or(0) <= MAX_IMAGE_LEN);

    let mut free_from = fatbin_section(read).map_or(0, |section| section.offset);
    let Ok(units) = units(input) else { return 0 };
    for (index, unit) in units.enumerate() {
        assert_eq!(unit.index, index);
        assert!(!unit.bytes.is_empty());
        assert_eq!(read(unit.offset, unit.bytes.len()), Some(unit.bytes));
        // A code object may have a section of that name too, but is one unit from its start.
        assert!(unit.offset >= free_from || unit.bytes.len() == input.len());
        free_from = unit.offset + unit.bytes.len();
    }

    let objects = code_objects(input).expect("it accepts what `units` does").flatten();
    objects.inspect(|object| object.kernels.iter().for_each(check_layout)).count()
}

fn check_layout(kernel: &Kernel) {
    assert!(kernel.kernarg_size <= MAX_KERNARG_SIZE);
    let mut free_from = 0;
    for argument in &kernel.arguments {
        assert!(argument.offset >= free_from);
        free_from = argument.offset + argument.size;
        assert!(free_from <= kernel.kernarg_size);
        assert!(argument.size == 8 || !matches!(argument.kind, ArgumentKind::Pointer { .. }));
    }
}
