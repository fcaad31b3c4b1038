//! What only a caller of the library can do. The program's tests cover links, pipes and signals.
#![cfg(test)]

use std::{fs, io};

#[test]
fn a_writer_that_fails_halfway_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("old"), "earlier").unwrap();
    for name in ["old", "new"] {
        let path = folder.path().join(name);
        millpond_file::check(&path).unwrap();
        let written = millpond_file::write(&path, |output| {
            output.write_all(&[0; 100_000])?;
            Err(io::Error::other("halfway"))
        });
        assert_eq!(written.unwrap_err().to_string(), "halfway");
    }
    assert_eq!(fs::read_to_string(folder.path().join("old")).unwrap(), "earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
