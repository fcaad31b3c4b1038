//! Puts data, style and scripts into one HTML file.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::clip;
use crate::destination::Destination;
use crate::output;

/// The room for data, in a file that must stay under 10 MB.
pub(super) const MAX_DATA_BYTES: usize = 9_500_000;

/// With no `<` in it, no label can close the script element or open a comment.
pub(super) fn json(data: &impl Serialize) -> serde_json::Result<String> {
    Ok(serde_json::to_string(data)?.replace('<', "\\u003c"))
}

/// Pages get passed around, and the folders are nobody else's business.
pub(super) fn file_name(path: &str) -> String {
    clip(&Path::new(path).file_name().unwrap_or_default().to_string_lossy())
}

pub(super) fn page(body: &str, script: &str, json: &str) -> String {
    let shared = concat!(include_str!("assets/text.js"), include_str!("assets/stacks.js"));
    // The data goes in last, so that nothing in it is taken for a placeholder.
    include_str!("assets/page.html")
        .replace("/* style */", include_str!("assets/style.css"))
        .replace("<!-- body -->", body)
        .replace("/* script */", &[shared, script].concat())
        .replacen("/* data */", json, 1)
}

pub(super) fn save(target: &Destination<'_>, page: &str, quietly: bool) -> Result<()> {
    target.write(|output| output.write_all(page.as_bytes()))?;
    if quietly { Ok(()) } else { output::print(format_args!("Wrote {target}.")) }
}
