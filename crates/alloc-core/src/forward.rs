//! Passing the calls of one [`Backend`](crate::Backend) on to another.

/// Writes every method of `Backend` but `facts`, `acquire`, `release` and `paging`, as a call to
/// the back end in `self.$device`. A provided method would answer for plain host memory instead,
/// so put `#[deny(clippy::missing_trait_methods)]` on the `impl`.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_backend {
    ($device:ident) => {
        $crate::forward_backend! { $device:
            unsafe fn read(from: $crate::Location<'_>, into: &mut [u8], on: $crate::Stream) -> ();
            unsafe fn write(to: $crate::Location<'_>, bytes: &[u8], on: $crate::Stream) -> ();
            unsafe fn copy(
                from: $crate::Location<'_>, to: $crate::Location<'_>, len: u64, on: $crate::Stream
            ) -> ();
            unsafe fn copy_from_peer(
                from: &$crate::Span<'_>, to: $crate::Location<'_>, on: $crate::Stream
            ) -> bool;
            unsafe fn fill(to: $crate::Location<'_>, len: u64, byte: u8, on: $crate::Stream) -> ();
        }
        $crate::forward_backend! { $device:
            fn free_bytes() -> $crate::Result<Option<u64>>;
            fn sharing() -> Option<&dyn $crate::Sharing>;
            fn after_trim(heap_bytes: u64) -> ();
            fn create_stream() -> $crate::Result<$crate::Stream>;
            fn close_stream(stream: $crate::Stream) -> ();
            fn is_finished(stream: $crate::Stream) -> bool;
            fn is_idle(stream: $crate::Stream) -> $crate::Result<bool>;
            fn is_forked(stream: $crate::Stream, origin: $crate::Stream) -> bool;
            fn record(stream: $crate::Stream) -> $crate::Result<Option<$crate::Fence>>;
            fn poll(fence: $crate::Fence) -> $crate::Result<bool>;
            fn wait(fence: $crate::Fence) -> $crate::Result<()>;
            fn order(stream: $crate::Stream, fence: $crate::Fence) -> $crate::Result<()>;
            fn synchronize(stream: $crate::Stream) -> $crate::Result<()>;
        }
    };
    ($device:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $output {
            self.$device.$name($($argument),*)
        }
    )*};
    ($device:ident: $(unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> $crate::Result<$output> {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.$device.$name($($argument),*) }
        }
    )*};
}
