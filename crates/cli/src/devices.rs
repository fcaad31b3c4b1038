//! `millpond devices`: what can be opened here.

use anyhow::Result;
use millpond::kit::MemoryKind;
use millpond::{Bytes, Device, PagingMode, Policy, Pool, Request};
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
    aliases: Vec<String>,
    description: String,
    default_pool: String,
    paging: String,
    paging_refused: Option<String>,
    total: Option<u64>,
    free: Option<u64>,
    alignment: u64,
    page_size: Option<u64>,
}

impl Entry {
    fn new(device: &Device) -> Result<Self> {
        let facts = device.facts();
        let has_memory = facts.kind != MemoryKind::Null;
        let free = device.free_bytes()?.filter(|_| has_memory);
        let pool = Pool::builder(device).build()?;
        // A driver may offer paging and refuse the first page. A full device is still listed.
        if pool.stats().paging != PagingMode::Off
            && let Ok(block) = pool.allocate(&Request::new(1))
        {
            pool.deallocate(block)?;
        }
        let stats = pool.stats();
        Ok(Self {
            device: facts.name.clone(),
            aliases: device.aliases(),
            description: facts.description.clone(),
            default_pool: Policy::default_for(facts).to_string(),
            paging: stats.paging.to_string(),
            paging_refused: stats.paging_refused,
            total: Some(facts.total).filter(|&total| has_memory && total != u64::MAX),
            free,
            alignment: facts.alignment,
            page_size: device.paging().map(|paging| paging.page_size()),
        })
    }

    fn other_names(&self) -> Option<String> {
        (!self.aliases.is_empty())
            .then(|| format!("{} serves {}", self.device, self.aliases.join(" and ")))
    }

    fn note(&self) -> Option<String> {
        let why = self.paging_refused.as_ref()?;
        Some(format!("{} takes whole regions, since paging was refused: {why}", self.device))
    }
}

pub(crate) fn run(args: &Args) -> Result<Status> {
    let header =
        ["device", "description", "default pool", "paging", "total", "free", "alignment", "page"];
    let (mut table, mut notes) = (Table::new(&header, 4), Vec::new());
    for device in Device::all() {
        let entry = Entry::new(&device)?;
        if args.json {
            output::print(serde_json::to_string(&entry)?)?;
        }
        notes.extend(entry.note().into_iter().chain(entry.other_names()));
        let sizes = [entry.total, entry.free, Some(entry.alignment), entry.page_size]
            .map(|size| size.map_or("-".to_owned(), |size| Bytes(size).to_string()));
        table.push(
            [entry.device, entry.description, entry.default_pool, entry.paging]
                .into_iter()
                .chain(sizes)
                .collect(),
        );
    }
    if !args.json {
        output::print(table)?;
        notes.into_iter().try_for_each(output::print)?;
    }
    Ok(Status::Done)
}

#[cfg(test)]
mod tests {
    use millpond::null::Call;
    use millpond::{Error, NullDevice};

    use super::*;

    #[test]
    fn a_device_that_refuses_its_first_page_is_listed_with_the_reason() -> Result<()> {
        let refuse = |call| match call {
            Call::Commit(_) => Err(Error::Device("not permitted".into())),
            _ => Ok(()),
        };
        let entry = Entry::new(&Device::new(NullDevice::builder().on_call(refuse).build()?))?;
        assert_eq!(entry.paging, "off");
        assert!(entry.note().is_some_and(|note| note.contains("not permitted")), "{entry:?}");
        assert_eq!(Entry::new(&Device::open("null")?)?.note(), None);
        Ok(())
    }
}
