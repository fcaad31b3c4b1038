//! Tells the source, which is `millpond-backend-wgpu`'s, which wgpu it has.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=wgpu30");
}
