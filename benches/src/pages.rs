//! The manual's Rust examples, as doctests. They are here because a published crate cannot include
//! files from outside its folder.

macro_rules! pages {
    ($($(#[$when:meta])* $name:ident $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            $(#[$when])*
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*

        #[cfg(test)]
        const LISTED: &[&str] = &[$($path),*];
    };
}

pages! {
    readme "README.md",
    adaptors "docs/adaptors.md",
    contributing "docs/contributing.md",
    #[cfg(feature = "cuda")]
    cuda "docs/cuda.md",
    devices "docs/devices.md",
    getting_started "docs/getting-started.md",
    integrations "docs/integrations.md",
    dlpack "docs/dlpack.md",
    planning "docs/planning.md",
    pools "docs/pools.md",
    recording "docs/recording.md",
    #[cfg(target_os = "linux")]
    serving "docs/serving.md",
    #[cfg(target_os = "linux")]
    sharing "docs/sharing.md",
    storage "docs/storage.md",
    #[cfg(feature = "vulkan")]
    vulkan "docs/vulkan.md",
    #[cfg(feature = "wgpu")]
    wgpu "docs/wgpu.md",
}

#[test]
fn every_page_with_rust_code_is_listed() -> std::io::Result<()> {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut pages = vec!["README.md".to_owned()];
    for entry in root.join("docs").read_dir()? {
        pages.push(format!("docs/{}", entry?.file_name().display()));
    }
    for page in pages.iter().filter(|page| page.ends_with(".md")) {
        let has_rust = std::fs::read_to_string(root.join(page))?.contains("```rust");
        assert!(!has_rust || LISTED.contains(&page.as_str()), "add {page} to {}", file!());
    }
    Ok(())
}
