//! The plan file: a header, three little-endian tables and a checksum. None of it is trusted.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::plan::MAX_ENTRIES;
use crate::{Entry, Place, Plan, PlanError};

const MAGIC: &[u8; 8] = b"MILLPLAN";
const VERSION: u32 = 1;
/// Stands for no `until`, or for no region.
const NONE: u32 = u32::MAX;

impl Plan {
    /// Writes the plan to a file, in place of any that is there. A failure leaves that untouched.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), PlanError> {
        millpond_file::write(path.as_ref(), |output| output.write_all(&self.to_bytes()))
            .map_err(|error| in_file(path.as_ref(), error))
    }

    /// Reads and checks the plan in a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PlanError> {
        let file = File::open(&path).map_err(|error| in_file(path.as_ref(), error))?;
        Self::read(file).map_err(|error| in_file(path.as_ref(), error))
    }

    /// The content of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(self.alignment.to_le_bytes());
        // The check that every plan has passed keeps counts and indices within 32 bits.
        for count in [self.regions.len(), self.starts.len(), self.entries.len()] {
            bytes.extend((count as u32).to_le_bytes());
        }
        bytes.extend(self.regions.iter().flat_map(|size| size.to_le_bytes()));
        bytes.extend(self.starts.iter().flat_map(|&start| (start as u32).to_le_bytes()));
        for entry in &self.entries {
            let place = entry.place.unwrap_or(Place { region: NONE, offset: 0 });
            bytes.extend(entry.size.to_le_bytes());
            bytes.extend(entry.align.to_le_bytes());
            bytes.extend(entry.until.unwrap_or(NONE).to_le_bytes());
            bytes.extend(place.region.to_le_bytes());
            bytes.extend(place.offset.to_le_bytes());
        }
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads and checks a plan. Memory grows with the bytes that arrive, whatever they claim.
    pub fn read(input: impl Read) -> Result<Self, PlanError> {
        let mut fields = Fields { input: std::io::BufReader::new(input), sum: Default::default() };
        if fields.bytes()?.as_ref() != Some(MAGIC) {
            return Err(invalid("this is not a plan file; `millpond plan` makes one from a trace"));
        }
        match fields.u32()? {
            VERSION => {}
            0 => return Err(invalid("the plan is damaged: there is no format version 0")),
            newer => {
                return Err(invalid(format!(
                    "the plan has format version {newer}, and this millpond reads version \
                     {VERSION}; upgrade, or make the plan again"
                )));
            }
        }
        let alignment = fields.u64()?;
        let (regions, steps, entries) = (fields.u32()?, fields.u32()?, fields.u32()?);
        if entries as usize > MAX_ENTRIES || regions > entries || steps > entries + 1 {
            return Err(invalid("the plan is damaged: its counts are impossible"));
        }
        let plan = Self {
            alignment,
            regions: fields.table(regions, Fields::u64)?,
            starts: fields.table(steps, |fields| Ok(fields.u32()? as usize))?,
            entries: fields.table(entries, Fields::entry)?,
        };
        if fields.sum.clone().finalize() != fields.u32()? {
            return Err(invalid("the plan is damaged: its checksum does not match"));
        }
        if fields.bytes::<1>()?.is_some() {
            return Err(invalid("the plan is damaged: more bytes follow its end"));
        }
        plan.checked().map_err(|error| invalid(format!("the plan is unsound: {error}")))
    }
}

fn invalid(why: impl ToString) -> PlanError {
    PlanError::Invalid(why.to_string())
}

fn in_file(path: &Path, cause: impl ToString) -> PlanError {
    PlanError::File { path: path.to_owned(), cause: cause.to_string() }
}

/// Reads numbers, and keeps the checksum of all that it has read.
struct Fields<R> {
    input: R,
    sum: crc32fast::Hasher,
}

impl<R: Read> Fields<R> {
    /// `None` if the input ends first.
    fn bytes<const N: usize>(&mut self) -> Result<Option<[u8; N]>, PlanError> {
        let mut bytes = [0; N];
        match self.input.read_exact(&mut bytes) {
            Ok(()) => self.sum.update(&bytes),
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => return Ok(None),
            Err(error) => return Err(invalid(error)),
        }
        Ok(Some(bytes))
    }

    fn field<const N: usize>(&mut self) -> Result<[u8; N], PlanError> {
        self.bytes()?.ok_or_else(|| invalid("the plan is cut off: the file is truncated"))
    }

    fn u32(&mut self) -> Result<u32, PlanError> {
        self.field().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, PlanError> {
        self.field().map(u64::from_le_bytes)
    }

    fn entry(&mut self) -> Result<Entry, PlanError> {
        let (size, align, until) = (self.u64()?, self.u64()?, self.u32()?);
        let place = Place { region: self.u32()?, offset: self.u64()? };
        let (until, place) =
            ((until != NONE).then_some(until), (place.region != NONE).then_some(place));
        Ok(Entry { size, align, until, place })
    }

    /// Reserves nothing ahead, since `count` may be a lie.
    fn table<T>(
        &mut self,
        count: u32,
        row: impl Fn(&mut Self) -> Result<T, PlanError>,
    ) -> Result<Vec<T>, PlanError> {
        let mut rows = Vec::new();
        for _ in 0..count {
            rows.push(row(self)?);
        }
        Ok(rows)
    }
}
