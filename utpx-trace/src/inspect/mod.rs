//! `utpx-trace inspect FILE`: lists the AMD kernels in a file, with the layout of their arguments.

mod catalog;
mod listing;
mod nvidia;

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use catalog::Catalog;
use clap::Args;
use serde::Serialize;
use utpx_codeobject::limits::MAX_IMAGE_LEN;
use utpx_codeobject::{Error, code_objects};
use utpx_linux::regular_file;
use utpx_model::text;
use utpx_model::units::counted;

use crate::options::Format;
use crate::{failure, output};

const SCHEMA: u32 = 1;

/// The exit status when only some of the file could be read.
const PARTIAL: u8 = 1;

#[derive(Serialize)]
struct Report {
    schema: u32,
    file: String,
    #[serde(flatten)]
    catalog: Catalog,
}

#[derive(Args)]
pub struct InspectArgs {
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    pub format: Format,
    /// A HIP program or shared library, an offload bundle or a code object
    pub file: PathBuf,
}

/// Returns the exit status.
pub fn inspect(args: &InspectArgs) -> Result<u8> {
    let file = text::plain(args.file.as_os_str().as_bytes());
    let catalog = regular_file::read(&args.file, MAX_IMAGE_LEN as u64)
        .map_err(anyhow::Error::from)
        .and_then(|bytes| catalog(&bytes))
        .with_context(|| format!("cannot inspect {file}"))?;
    let report = Report { schema: SCHEMA, file, catalog };
    output::write_as(&report, listing::write, args.format, io::stdout().lock())?;

    let unreadable = report.catalog.unreadable.len() as u64;
    if unreadable == 0 {
        return Ok(0);
    }
    let parts = counted(unreadable, "part", "parts");
    failure::note(&format!("{parts} of {} could not be read; kernels may be missing", report.file));
    Ok(PARTIAL)
}

/// Fails unless at least one code object can be read.
fn catalog(bytes: &[u8]) -> Result<Catalog> {
    ensure!(!bytes.is_empty(), "the file is empty");
    let objects = match code_objects(bytes) {
        Err(_) if nvidia::has_code(bytes) => bail!(
            "it has CUDA code and no AMD GPU code; NVIDIA's driver describes those kernels \
             itself, and the agent asks it"
        ),
        Err(Error::Unrecognized) => bail!(
            "{}; give a HIP program, shared library, bundle or code object",
            Error::Unrecognized
        ),
        objects => objects?,
    };
    let catalog = Catalog::of(objects)?;
    match catalog.unreadable.first() {
        _ if !catalog.targets.is_empty() => Ok(catalog),
        Some(part) => bail!("{part}"),
        None => bail!("no AMD GPU code: its bundles hold no code object"),
    }
}
