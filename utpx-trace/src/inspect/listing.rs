//! A file's kernels as text.

use std::collections::BTreeSet;
use std::io::{Result, Write};

use utpx_model::units::counted;

use super::Report;
use super::catalog::{Argument, Kernel, Layout, Target};

pub fn write(Report { file, catalog, .. }: &Report, out: &mut impl Write) -> Result<()> {
    let kernels = counted(catalog.kernels.len() as u64, "kernel", "kernels");
    writeln!(out, "{file}: {kernels} for {}", targets(&catalog.targets))?;
    let unknown = catalog.kernels.values().filter(|it| it.unknown_layout.is_some()).count();
    if unknown != 0 {
        writeln!(out, "{unknown} of unknown layout; the agent demotes what such a kernel may use")?;
    }
    catalog.unreadable.iter().try_for_each(|part| writeln!(out, "unreadable: {part}"))?;
    catalog.kernels.values().try_for_each(|kernel| write_kernel(kernel, out))
}

fn write_kernel(kernel: &Kernel, out: &mut impl Write) -> Result<()> {
    writeln!(out, "\n{}", kernel.name)?;
    kernel.unknown_layout.iter().try_for_each(|why| writeln!(out, "  unknown layout: {why}"))?;
    for (layout, on) in &kernel.layouts {
        writeln!(out, "  {}: {} bytes", targets(on), layout.size)?;
        write_arguments(layout, out)?;
    }
    Ok(())
}

fn write_arguments(layout: &Layout, out: &mut impl Write) -> Result<()> {
    if !layout.arguments.is_empty() {
        writeln!(out, "    offset  size  kind")?;
    }
    for run in layout.arguments.chunk_by(|a, b| a.hidden && b.hidden) {
        let (Argument { offset, kind, hidden, name, .. }, last) = (&run[0], &run[run.len() - 1]);
        let kind = match (hidden, name) {
            (true, _) => format!("{} hidden, set by the runtime", run.len()),
            (false, Some(name)) => format!("{kind} ({name})"),
            (false, None) => kind.clone(),
        };
        writeln!(out, "    {offset:>6} {:>5}  {kind}", last.offset + last.size - offset)?;
    }
    Ok(())
}

fn targets(targets: &BTreeSet<Target>) -> String {
    let target = |it: &Target| format!("{} (v{})", it.architecture, it.code_object_version);
    targets.iter().map(target).collect::<Vec<_>>().join(", ")
}
