//! Programs that must not compile, because types alone keep them from breaking memory.
//!
//! Nothing borrowed outlives its storage, or meets a write:
//!
//! ```compile_fail,E0515
//! fn stale(storage: millpond_storage::Storage) -> &'static [u8] { storage.as_slice().unwrap() }
//! ```
//! ```compile_fail,E0505
//! fn stale(storage: millpond_storage::Storage) {
//!     let span = storage.span();
//!     drop(storage);
//!     println!("{span:?}");
//! }
//! ```
//! ```compile_fail,E0499
//! fn alias(mut storage: millpond_storage::Storage) {
//!     let _both = [storage.as_mut_slice::<u8>(), storage.as_mut_slice::<u8>()];
//! }
//! ```
//! ```compile_fail,E0502
//! fn alias(mut part: millpond_storage::ViewMut<'_>) {
//!     let seen = part.view(..);
//!     let _ = part.fill(0u8);
//!     println!("{seen:?}");
//! }
//! ```
//!
//! A buffer with one owner lends no handle that could outlive the loan:
//!
//! ```compile_fail,E0308
//! # use millpond_storage::{AnyBuffer, HostBuffer, Storage};
//! fn share(buffer: &HostBuffer<u8>) -> Storage { buffer.as_view().view(..).unwrap() }
//! ```
//!
//! Only plain values are elements:
//!
//! ```compile_fail,E0277
//! fn forge(storage: millpond_storage::Storage) { let _ = storage.to_vec::<char>(); }
//! ```
//!
//! An owner may be dropped on any thread and at any time, and a bare pointer needs `unsafe`:
//!
//! ```compile_fail,E0277
//! fn wrap(bytes: std::rc::Rc<[u8]>) {
//!     let _ = millpond_storage::Storage::from_owner(bytes, millpond_alloc_core::DType::U8);
//! }
//! ```
//! ```compile_fail,E0521
//! fn wrap(bytes: &mut [u8]) {
//!     let _ = millpond_storage::Storage::from_owner_mut(bytes, millpond_alloc_core::DType::U8);
//! }
//! ```
//! ```compile_fail,E0133
//! fn wrap(memory: millpond_storage::ForeignMemory) {
//!     let _ = millpond_storage::Storage::from_foreign(memory, millpond_alloc_core::DType::U8);
//! }
//! ```
