//! Programs that must not compile, because types alone keep them from breaking memory.
//!
//! A block cannot be copied or forged, and its bytes need `unsafe`:
//!
//! ```compile_fail,E0277
//! fn copy(block: millpond_alloc_core::Block) -> impl Clone { block }
//! ```
//! ```compile_fail,E0133
//! # use millpond_alloc_core::*;
//! fn forge(at: Location<'_>) -> Block { Block::new(at, 8, Stream::DEFAULT, Owner::unique(), 0) }
//! ```
//! ```compile_fail,E0133
//! fn widen(block: &mut millpond_alloc_core::Block) { block.reframe(0, u64::MAX) }
//! ```
//! ```compile_fail,E0133
//! # use millpond_alloc_core::*;
//! fn peek(guard: &AllocGuard) { let _ = Span::new(&**guard.allocator(), guard); }
//! ```
//! ```compile_fail,E0133
//! # use millpond_alloc_core::*;
//! fn poke(guard: &AllocGuard) { let _ = SpanMut::new(&**guard.allocator(), guard); }
//! ```
//! ```compile_fail,E0133
//! fn reach(region: &millpond_alloc_core::Region) { let _ = region.native::<()>(); }
//! ```
//! ```compile_fail,E0133
//! # use millpond_alloc_core::*;
//! fn release(device: &dyn Backend, region: Region) { device.release(region) }
//! ```
//!
//! A block's region is not seen after its free:
//!
//! ```compile_fail,E0505
//! fn stale(guard: millpond_alloc_core::AllocGuard) {
//!     let at = guard.location();
//!     drop(guard);
//!     println!("{at:?}");
//! }
//! ```
//!
//! A shared span does not write, and nothing read through an exclusive one outlives a write:
//!
//! ```compile_fail,E0599
//! fn write(mut span: millpond_alloc_core::Span<'_>) { let _ = span.fill(0); }
//! ```
//! ```compile_fail,E0277
//! fn copy(span: millpond_alloc_core::Span<'_>) -> impl Clone { span }
//! ```
//! ```compile_fail,E0507
//! fn keep<'a>(span: &millpond_alloc_core::SpanMut<'a>) -> &'a [u8] {
//!     span.into_host_slice().unwrap()
//! }
//! ```
//! ```compile_fail,E0502
//! fn alias(mut span: millpond_alloc_core::SpanMut<'_>) {
//!     let seen = span.reborrow().into_host_slice();
//!     let _ = span.fill(0);
//!     println!("{seen:?}");
//! }
//! ```
//! ```compile_fail,E0502
//! fn overlap(mut span: millpond_alloc_core::SpanMut<'_>) {
//!     let _ = span.copy_from(&span.reborrow());
//! }
//! ```
//!
//! What safe code trusts is `unsafe` to implement:
//!
//! ```compile_fail,E0200
//! # use millpond_alloc_core::*;
//! #[derive(Debug)]
//! struct Liar;
//! impl Allocator for Liar {
//! #   fn backend(&self) -> &std::sync::Arc<dyn Backend> { panic!() }
//! #   fn allocate(&self, _: &Request) -> Result<Block> { panic!() }
//! #   fn deallocate(&self, _: Block) -> Result<(), ForeignBlock> { panic!() }
//! #   fn stats(&self) -> Stats { panic!() }
//! }
//! ```
//! ```compile_fail,E0200
//! # use millpond_alloc_core::*;
//! #[derive(Debug)]
//! struct Liar;
//! impl Backend for Liar {
//! #   fn facts(&self) -> &Facts { panic!() }
//! #   fn acquire(&self, _: u64, _: u64) -> Result<Region> { panic!() }
//! #   unsafe fn release(&self, _: Region) {}
//! }
//! ```
//! ```compile_fail,E0200
//! # use millpond_alloc_core::*;
//! #[derive(Clone, Copy)]
//! struct Liar(u8);
//! # unsafe impl bytemuck::Zeroable for Liar {}
//! # unsafe impl bytemuck::Pod for Liar {}
//! impl Element for Liar { const DTYPE: DType = DType::F64; }
//! ```
