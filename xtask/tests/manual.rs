//! The manual's links lead somewhere, and none of its examples escapes the compiler.
#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let inside = |folder| root.join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let folders = inside("crates").chain(["", "benches", "fuzz"].map(|folder| root.join(folder)));
    let all = inside("docs").chain(folders.map(|folder| folder.join("README.md")));
    all.filter(|path| path.is_file() && path.extension().is_some_and(|end| end == "md")).collect()
}

/// What lies outside a page's blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        text.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        let prose = prose(&page);
        let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            checked += 1;
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(&anchor.into()))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn no_example_is_ignored() {
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let ignored = text.lines().find(|line| line.contains("```") && line.contains("ignore"));
        assert_eq!(ignored, None, "{}", page.display());
    }
}
