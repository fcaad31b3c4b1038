//! The one way in which millpond writes a file: whole, or not at all.
//!
//! A draft takes the name only once it is complete. Links are followed, an earlier file's mode
//! stays, and what cannot be replaced, such as a pipe or a device, is written through.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Puts what `content` writes at `path`. If anything fails, an earlier file is untouched.
pub fn write(
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &File| {
        let mut output = BufWriter::new(file);
        content(&mut output)?;
        output.flush()
    };
    let Some(path) = replaceable(path)? else {
        let append = || File::options().append(true).open(path);
        return fill(&standard_output(path).map_or_else(append, Ok)?);
    };
    let draft = draft(&path)?;
    fill(&draft)?;
    // A network's full disk shows only here, and a `commit` that fails keeps its draft.
    draft.sync_all()?;
    draft.commit()
}

/// Finds out now whether [`write()`] could start, and changes nothing.
pub fn check(path: &Path) -> io::Result<()> {
    // Opening a pipe just to try it would disturb its other end.
    replaceable(path)?.map_or(Ok(()), |path| draft(&path)?.discard())
}

/// Whether `path` is a pipe, a device or an open descriptor, and so is written through.
pub fn is_stream(path: &Path) -> bool {
    matches!(replaceable(path), Ok(None))
}

/// This process's standard output, if `path` leads to it. Opened anew it would have a position of
/// its own, and the shell's next command would write over what we wrote.
#[cfg(unix)]
pub fn standard_output(path: &Path) -> Option<File> {
    use std::os::fd::AsFd;
    use std::os::unix::fs::MetadataExt;

    let file = File::from(io::stdout().as_fd().try_clone_to_owned().ok()?);
    let (ours, named) = (file.metadata().ok()?, path.metadata().ok()?);
    ((ours.dev(), ours.ino()) == (named.dev(), named.ino())).then_some(file)
}

/// No path leads to standard output here.
#[cfg(not(unix))]
pub fn standard_output(_: &Path) -> Option<File> {
    None
}

/// A name beside `path`: `run.csv` with the tag `cpu` is `run.cpu.csv`.
pub fn tagged(path: &Path, tag: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (stem, ending) = name.split_at(name.find('.').unwrap_or(name.len()));
    path.with_file_name(format!("{stem}.{tag}{ending}"))
}

/// Where the links of `path` end, whether a file is there or not. `None` for a stream.
fn replaceable(path: &Path) -> io::Result<Option<PathBuf>> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => return Err(is_a_folder()),
        Ok(found) if !found.is_file() => return Ok(None),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        if path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(is_a_folder());
        }
        let folder = path.parent().ok_or_else(is_a_folder)?;
        if !folder.try_exists()? {
            return Err(io::Error::new(ErrorKind::NotFound, "its folder does not exist"));
        }
        // `/dev/stdout` may lead to a file, which its owner holds open and may have written to.
        let is_descriptors = |real: PathBuf| real.starts_with("/proc") || real == *"/dev/fd";
        if folder.canonicalize().is_ok_and(is_descriptors) {
            return Ok(None);
        }
        if !path.is_symlink() {
            return Ok(Some(path));
        }
        path = folder.join(path.read_link()?);
    }
    Err(io::Error::other("it leads through too many links"))
}

fn is_a_folder() -> io::Error {
    io::Error::new(ErrorKind::IsADirectory, "it is a folder")
}

fn draft(path: &Path) -> io::Result<AtomicWriteFile> {
    // A rename asks only the folder's permission, so the file's own is asked here.
    if let Ok(earlier) = fs::metadata(path) {
        if earlier.permissions().readonly() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it is read-only"));
        }
        File::options().write(true).open(path)?;
    }
    AtomicWriteFile::open(path)
}
