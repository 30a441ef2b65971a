//! The process that answers questions about files. Its standard input is the channel.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use serde::Serialize;
use utpx_linux::channel::Channel;
use utpx_linux::located::FileKey;
use utpx_linux::mapped::Mapped;
use utpx_linux::privileges;
use utpx_linux::procfs::descriptor_path;
use utpx_model::recorded::VendorName;
use utpx_model::text::Raw;

use super::names::Names;
use super::words::SymbolTable;
use super::{Question, build_id, exports, unwind_table, vendor};

const MAX_FILE_BYTES: u64 = 4 << 30;
/// When this many are open, all are closed.
const MAX_FILES: usize = 128;

struct Opened {
    file: File,
    mapped: Mapped,
    names: OnceCell<Names>,
    words: OnceCell<Option<SymbolTable>>,
}

pub fn serve() -> Result<u8> {
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?);
    // What it shows depends on the rights with which it was opened.
    let pagemap = File::open("/proc/self/pagemap").ok();
    privileges::give_up()?;
    let mut files = HashMap::new();
    while let Some(((key, question), fds)) = channel.receive::<(FileKey, Question)>()? {
        if files.len() == MAX_FILES {
            files.clear();
        }
        match question {
            // These files are asked about once, and must not stay open.
            Question::Vendor(named) => {
                let named = named.map(|vendor| vendor.0);
                let found = open(fds.first()).and_then(|it| vendor::of(it.mapped.bytes(), named));
                answer(&channel, found.map(|found| found.map(VendorName)))
            }
            Question::Sites(vendor) => {
                let sites =
                    open(fds.first()).and_then(|it| exports::sites(it.mapped.bytes(), vendor.0));
                answer(&channel, sites)
            }
            Question::BuildId => answer(&channel, open(fds.first()).map(|it| build_id(&it.file))),
            Question::SharesPages => answer(&channel, shares_pages(&fds, pagemap.as_ref())),
            Question::Rule(offset) => {
                let file = cached(&mut files, key, &fds);
                answer(&channel, file.map(|it| unwind_table::rule(it.mapped.bytes(), offset)))
            }
            Question::Names(offset) => {
                answer(&channel, cached(&mut files, key, &fds).map(|it| it.names().at(offset)))
            }
            Question::Variable(offset) => {
                answer(&channel, cached(&mut files, key, &fds).map(|it| it.variable(offset)))
            }
        }?;
    }
    Ok(0)
}

impl Opened {
    fn names(&self) -> &Names {
        self.names
            .get_or_init(|| Names::new(descriptor_path(&self.file), self.mapped.bytes().len()))
    }

    fn variable(&self, offset: u64) -> Option<Raw> {
        let words = self.words.get_or_init(|| SymbolTable::read(self.file.try_clone().ok()?));
        let word = words.as_ref().and_then(|words| words.name_at(offset));
        word.map(Raw::new).or_else(|| self.names().starting_at(offset))
    }
}

fn answer(channel: &Channel, answer: Result<impl Serialize>) -> io::Result<()> {
    channel.send(&answer.map_err(|error| format!("{error:#}")), &[])
}

fn open(handle: Option<&OwnedFd>) -> Result<Opened> {
    let file = File::open(descriptor_path(handle.context("no file came with the question")?))?;
    let mapped = Mapped::new(&file, MAX_FILE_BYTES)?;
    Ok(Opened { file, mapped, names: OnceCell::new(), words: OnceCell::new() })
}

fn cached<'a>(
    files: &'a mut HashMap<FileKey, Opened>,
    key: FileKey,
    fds: &[OwnedFd],
) -> Result<&'a Opened> {
    use std::collections::hash_map::Entry;
    Ok(match files.entry(key) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => place.insert(open(fds.first())?),
    })
}

fn shares_pages(fds: &[OwnedFd], pagemap: Option<&File>) -> Result<bool> {
    let files = [open(fds.first())?, open(fds.get(1))?];
    let [a, b] = files.each_ref().map(|it| it.mapped.first_page(pagemap?));
    Ok(a.is_some() && a == b)
}
