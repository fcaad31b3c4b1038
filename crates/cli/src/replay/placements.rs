//! The file of `--placements`.

use std::io::{self, Write};

use millpond::trace::Placement;

pub(super) fn write(placements: &[Placement], output: &mut dyn Write) -> io::Result<()> {
    writeln!(output, "id,region,offset")?;
    placements.iter().try_for_each(|Placement { id, at, .. }| match at {
        Some((region, offset)) => writeln!(output, "{id},{region},{offset}"),
        None => writeln!(output, "{id},,"),
    })
}
