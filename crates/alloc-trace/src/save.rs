//! Saving a trace under a file name.

use std::io;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::Trace;

impl Trace {
    /// Writes the trace to a CSV file, gzipped if the name ends in `.gz`.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. An earlier file is then untouched.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        millpond_file::write(path, |output| {
            if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gz")) {
                let mut packed = GzEncoder::new(output, Compression::default());
                self.write_csv(&mut packed)?;
                packed.try_finish()
            } else {
                self.write_csv(output)
            }
        })
    }
}
