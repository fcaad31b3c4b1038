//! Keeps blocks for callers who hold only an address, as `free(pointer)` does.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::{Block, lock};

/// Live blocks, found by the address at which they start. Any thread may use it.
///
/// ```
/// use millpond_alloc_core::{AddressTable, Allocator, Direct, Request};
///
/// static TABLE: AddressTable = AddressTable::new();
///
/// let allocator = Direct::new(millpond_backend_cpu::open()?);
/// let address = TABLE.insert(allocator.allocate(&Request::new(100))?).expect("an address");
/// assert_eq!(TABLE.with(address, |block| block.size()), Some(100));
/// let offsets = [0, 99, 100].map(|offset| TABLE.find(address + offset, |_, at| at));
/// assert_eq!(offsets, [Some(0), Some(99), None]);
/// allocator.deallocate(TABLE.remove(address).expect("the block"))?;
/// assert!(TABLE.remove(address).is_none());
/// assert!(TABLE.insert(allocator.allocate(&Request::new(0))?).is_err());
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct AddressTable(Mutex<BTreeMap<u64, Block>>);

impl AddressTable {
    /// An empty table. It takes nothing from the heap until it is used.
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Keeps `block`, and returns its address.
    ///
    /// The block is handed back if it has no address of its own: it is empty, its device has no
    /// addresses, or another block in the table starts there.
    pub fn insert(&self, block: Block) -> Result<u64, Block> {
        let Some(address) = block.location().and_then(|at| at.address()) else { return Err(block) };
        let mut blocks = lock(&self.0);
        if blocks.contains_key(&address) {
            return Err(block);
        }
        blocks.insert(address, block);
        Ok(address)
    }

    /// Takes out the block that starts at `address`.
    pub fn remove(&self, address: u64) -> Option<Block> {
        lock(&self.0).remove(&address)
    }

    /// Lends out the block that `address` lies in, with its offset there, as [`with`](Self::with) does.
    pub fn find<R>(&self, address: u64, use_block: impl FnOnce(&Block, u64) -> R) -> Option<R> {
        let blocks = lock(&self.0);
        let (start, block) = blocks.range(..=address).next_back()?;
        (address - start < block.size()).then(|| use_block(block, address - start))
    }

    /// Lends out the block that starts at `address`. The table is locked meanwhile, so `use_block`
    /// must not call it.
    pub fn with<R>(&self, address: u64, use_block: impl FnOnce(&Block) -> R) -> Option<R> {
        lock(&self.0).get(&address).map(use_block)
    }
}
