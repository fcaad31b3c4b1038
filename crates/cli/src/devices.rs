//! `millpond devices`: what can be opened here.

use anyhow::Result;
use millpond::kit::MemoryKind;
use millpond::{Bytes, Device, Policy};
use serde::Serialize;

use crate::table::Table;
use crate::{Status, output};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Serialize)]
struct Entry {
    device: String,
    description: String,
    default_pool: String,
    total: Option<u64>,
    free: Option<u64>,
    alignment: u64,
    page_size: Option<u64>,
}

impl Entry {
    fn new(device: &Device) -> Result<Self> {
        let facts = device.facts();
        let has_memory = facts.kind != MemoryKind::Null;
        Ok(Self {
            device: facts.name.clone(),
            description: facts.description.clone(),
            default_pool: Policy::default_for(device.facts()).to_string(),
            total: Some(facts.total).filter(|&total| has_memory && total != u64::MAX),
            free: device.free_bytes()?.filter(|_| has_memory),
            alignment: facts.alignment,
            page_size: device.paging().map(|paging| paging.page_size()),
        })
    }
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let header = ["device", "description", "default pool", "total", "free", "alignment", "page"];
    let mut table = Table::new(&header, 3);
    for device in Device::all() {
        let entry = Entry::new(&device)?;
        if args.json {
            output::print(serde_json::to_string(&entry)?)?;
        }
        let sizes = [entry.total, entry.free, Some(entry.alignment), entry.page_size]
            .map(|size| size.map_or("-".to_owned(), |size| Bytes(size).to_string()));
        table.push(
            [entry.device, entry.description, entry.default_pool]
                .into_iter()
                .chain(sizes)
                .collect(),
        );
    }
    if !args.json {
        output::print(table)?;
    }
    Ok(Status::Done)
}
