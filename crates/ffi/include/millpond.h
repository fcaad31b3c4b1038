/* millpond: pooled CUDA memory for C and C++.
 *
 * Each device has a default pool, made at its first use with the settings in MILLPOND_CONF, in the
 * device's primary context, which the CUDA runtime uses too. Any thread may call any function.
 *
 * A program that follows a release's header and manual keeps working with later libraries, unless
 * users gain from a break; CHANGELOG.md then gives the upgrade step. All else may change.
 */
#ifndef MILLPOND_H
#define MILLPOND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t or CUstream, of the primary context or of one of its green contexts.
 * cudaStreamLegacy is the primary context's default stream, and cudaStreamPerThread the calling
 * thread's. NULL is the first, or the second if the caller is built for per-thread streams.
 * You may destroy a stream at any time, unless you have passed it to millpond_open_stream. */
typedef struct CUstream_st *millpond_stream;

/* Add it to any call's `device` to mean that device's pool of pinned host memory, which
 * MILLPOND_CONF does not concern. There millpond_alloc ignores its stream, and the host may use
 * the block at once. Record the stream of each copy that is not waited for. */
enum { MILLPOND_PINNED = 1 << 16 };

/* The `device` of millpond_alloc and millpond_import for host memory that processes can share. It
 * needs no GPU, and streams are ignored. Each block that is not an import keeps a file open. */
enum { MILLPOND_SHAREABLE_HOST = 1 << 15 };

/* The room for an exported block's handle. */
enum { MILLPOND_HANDLE_SIZE = 128 };

/* Graphs that never run at once, and so share their scratch memory. 0 is no group. */
typedef uint64_t millpond_group;

/* Take any status that you do not know for a failure. */
typedef enum millpond_status {
    MILLPOND_OK = 0,
    MILLPOND_OUT_OF_MEMORY = 1,
    MILLPOND_INVALID = 2,     /* A bad argument, or a mistake in MILLPOND_CONF. */
    MILLPOND_UNAVAILABLE = 3, /* No driver, or no such device. */
    MILLPOND_UNSUPPORTED = 4,
    MILLPOND_DEVICE_ERROR = 5,
    MILLPOND_INTERNAL_ERROR = 6, /* A bug in this library. */
    MILLPOND_PAUSED = 7,
    /* Never returned. It keeps the type 32 bits wide, and later statuses within its range. */
    MILLPOND_STATUS_MAX = 0x7fffffff
} millpond_status;

/* How a pool uses virtual memory, as `paging=` in MILLPOND_CONF names it. */
enum { MILLPOND_PAGING_STITCH = 1, MILLPOND_PAGING_MOVE = 2, MILLPOND_PAGING_OFF = 3 };

/* In bytes, reserved = live + padding + pending + held + cached. */
typedef struct millpond_stats {
    uint64_t reserved; /* Taken from the device. */
    uint64_t live;     /* Asked for, and not yet freed. */
    uint64_t padding;  /* Added to that by rounding. */
    uint64_t pending;  /* Freed, and waiting for a stream. */
    uint64_t held;     /* Freed, and kept for a capture or a freeze. */
    uint64_t cached;   /* Ready to be handed out. */
    uint64_t peak_reserved;
    uint64_t peak_live;
    uint64_t active; /* Live blocks. */
    uint64_t allocations;
    uint64_t frees;
    uint64_t hits; /* Allocations that needed no new memory. */
    uint64_t failures;
    uint64_t device_calls;
    uint64_t planned; /* Allocations served from a plan. */
    uint64_t limit;   /* The bound on reserved, or UINT64_MAX. */
    uint64_t paging;  /* The MILLPOND_PAGING_ mode that is on. */
    uint64_t device_reserved; /* By the default pool and all tags, which the limit is over. */
    uint64_t is_paused;
    uint64_t paused; /* What a resume would reserve. It is in no other field. */
    uint64_t kept;   /* The paused contents, in the device's pinned pool. */
} millpond_stats;

/* Bytes that are in no live block, by the column of the stats that counts them. */
enum { MILLPOND_PENDING = 1, MILLPOND_HELD = 2, MILLPOND_CACHED = 3 };
typedef struct millpond_extent {
    uint64_t address;
    uint64_t size;
    uint64_t state;
    millpond_group group; /* The group that holds them, if any. */
} millpond_extent;

/* Memory that came from the driver or, if `bytes` is negative, went back. */
typedef struct millpond_change {
    uint64_t address;
    int64_t bytes;
} millpond_change;

/* Fails if MILLPOND_CONF has a mistake that shows without a device. It starts no driver. */
millpond_status millpond_check_settings(void);

/* Sets *pointer to `size` bytes for work on `stream`, aligned to 256. It is NULL after a failure,
 * and for no bytes. A capturing stream is refused, unless millpond_begin_capture came first. */
millpond_status millpond_alloc(int device, size_t size, millpond_stream stream, void **pointer);

/* Frees a block, or nothing for NULL. Work may still be queued on its own stream and on those
 * recorded for it. An address at which no live block starts is MILLPOND_INVALID. */
millpond_status millpond_free(void *pointer);

/* Sets *pointer to a block of no bytes, which can grow to `max_size` where it is. */
millpond_status millpond_alloc_growable(int device, size_t max_size, millpond_stream stream,
                                        void **pointer);

/* Makes such a block `size` bytes long. New bytes are unspecified, and whole pages that it gives up
 * may serve others. No other call may name the block meanwhile. */
millpond_status millpond_resize(void *pointer, size_t size);

/* Sets *fork to another such block, on the same stream, with the first `size` bytes of this one.
 * The two share their first *shared bytes, which are whole pages, and the rest is copied on the
 * stream. Do not write shared bytes again, through either. A block that has shrunk into them cannot
 * grow, but can be forked. `shared` may be NULL. No other call may name the block meanwhile. */
millpond_status millpond_fork(void *pointer, size_t size, size_t max_size, void **fork,
                              size_t *shared);

/* Sets *tag to the number of the device's pool of this name, which is made if need be. Pass it as
 * `device` to any call. A tag has pages of its own, under the device's one limit, and a pool that
 * lacks room takes the others' idle memory. After a failure *tag is -1. */
millpond_status millpond_open_tag(int device, const char *name, int *tag);

/* Waits for the device, and gives all the memory of a tag, or of a default pool, back to the driver.
 * Addresses stay. With `keep`, live bytes are copied to the device's pinned pool first. Until the
 * resume, queue no work on its blocks and launch no graph that uses them; allocation is
 * MILLPOND_PAUSED, and blocks may be freed. A failure loses no byte that was to be kept, and the
 * call can be repeated. */
millpond_status millpond_pause(int tag, int keep);

/* Puts memory at the same addresses, with the kept bytes or with zeros, and waits for that. After a
 * failure, such as MILLPOND_OUT_OF_MEMORY, it is still paused and its copy is whole. */
millpond_status millpond_resume(int tag);

/* Has `handler` called when this pool, or another of the device, can find no room for `size` bytes.
 * While it returns non-zero the request is tried again. It runs on the thread that asked, and may
 * call this library. NULL removes it. */
millpond_status millpond_set_handler(int device, int (*handler)(void *user, uint64_t size),
                                     void *user);

/* Says that work on `stream` uses the block too, so that it is not reused before that work ends.
 * This orders no streams. NULL is the default stream of the block's own device. Another device's
 * stream is accepted once that device has a pool. The free waits for none of them. */
millpond_status millpond_record_stream(void *pointer, millpond_stream stream);

/* Likewise, for a stream of `device`, so that NULL can mean another device's default stream. */
millpond_status millpond_record_device_stream(void *pointer, int device, millpond_stream stream);

/* Lets work on `peer` reach all pages of `device`, present and future. Call
 * cudaDeviceEnablePeerAccess too, which covers a pool without paging. */
millpond_status millpond_enable_peer_access(int device, int peer);

/* Promises that `stream` is passed to millpond_close_stream before it is destroyed, and that
 * millpond_begin_capture comes before each capture that it is in. The pool may then ask at any time
 * how far it has got, so its idle memory serves other streams as soon as it can. Any other stream
 * is touched only in calls that name it. */
millpond_status millpond_open_stream(int device, millpond_stream stream);

/* Stops using `stream`, which gets no more work on its blocks. They stay valid, and its idle memory
 * serves other streams once its work has ended. */
millpond_status millpond_close_stream(millpond_stream stream);

/* Sets *group to a group with no graph and no memory. The group of a tag is paused with it, and
 * a stream that captures for it may allocate only from that tag. */
millpond_status millpond_create_group(int device, millpond_group *group);

/* Call it before cudaStreamBeginCapture on `stream`; it may wait for queued work. Until
 * millpond_end_capture, the stream stays alive, and blocks that are allocated or recorded on it, or
 * on a stream that forks from it, are the group's: freeing one leaves its bytes to the graph.
 * A block that outlives its capture may lie in another graph's scratch, so read it before another
 * graph of the group runs. */
millpond_status millpond_begin_capture(millpond_group group, millpond_stream stream);

/* Like millpond_alloc, and brings `stream` into the group's capture. If none has begun, this
 * begins one that records nothing, for work that warms up in the graphs' own memory; it may wait
 * for queued work, and millpond_end_capture ends it.
 * `at` is NULL, or the address of a block that the group has had, to take those bytes again. That
 * is MILLPOND_INVALID unless all of them are its scratch. */
millpond_status millpond_group_alloc(millpond_group group, size_t size, millpond_stream stream,
                                     void *at, void **pointer);

/* Call it after cudaStreamEndCapture, whether that succeeded or not. */
millpond_status millpond_end_capture(millpond_group group);

/* Says that graphs of the group are launched on `stream`, if none was captured on it. */
millpond_status millpond_record_launch(millpond_group group, millpond_stream stream);

/* Gives the group's freed blocks back once the launches so far have ended, or does nothing for 0.
 * None of its graphs is launched again. */
millpond_status millpond_destroy_group(millpond_group group);

/* Fills *stats. Pass sizeof(millpond_stats), which lets later versions add fields. Those that an
 * older library does not know are zero. */
millpond_status millpond_get_stats(int device, millpond_stats *stats, size_t size);

/* Calls `visit` for each extent, as they stood at one moment. It may call this library. */
millpond_status millpond_list_freed(int device, void (*visit)(void *user, const millpond_extent *),
                                    void *user);

/* Takes the oldest change to the reserved bytes of the device, with its tags, or gives zeros if there
 * is none. Changes are kept from the first call on, until they are taken. */
millpond_status millpond_next_change(int device, millpond_change *change);

/* Bounds reserved bytes, or does not for UINT64_MAX. Lowering it releases what can be released.
 * A device's limit is over its tags too, and a tag's is beside that. */
millpond_status millpond_set_limit(int device, uint64_t bytes);

/* Starts the peaks again from the present values. */
millpond_status millpond_reset_peaks(int device);

/* Gives idle memory back to the device, waiting for queued work. `released` may be NULL. */
millpond_status millpond_trim(int device, uint64_t *released);

/* Marks the end of one iteration of the main loop, for planned pools and recordings. */
millpond_status millpond_end_step(int device);

/* Lets other processes of this user have a block, with no copy, under Linux. `handle` gets a C
 * string to send them, the same at each call for one block. An import waits for the work that is
 * queued by now on `stream` and on the block's other streams.
 *
 * After its free, the block is not reused until every importer has freed it or has died. The handle
 * is then stale, unless `outlasts_free` was set: each such call keeps it good for one more import.
 * An importer can reach all of the driver's handles that the block lies in, and so other blocks of its
 * pool, unless it is from the tag "shareable". A pool cannot pause while a block of it is imported,
 * or is kept for an import. */
millpond_status millpond_export(void *pointer, millpond_stream stream, int outlasts_free,
                                char handle[MILLPOND_HANDLE_SIZE]);

/* Sets *pointer to that block, and *size, which may be NULL, to its size. It stays valid even if its
 * exporter ends. millpond_free waits for the device and lets go of it; during a capture that fails,
 * and can be repeated. With a NULL `pointer` this waits and counts as an import, and maps nothing. */
millpond_status millpond_import(int device, const char *handle, void **pointer, size_t *size);

/* Why this thread's last failed call failed, or "". It lasts until the thread's next failure. */
const char *millpond_last_error(void);

/* Sets *pointer to `size` bytes of ordinary host memory, aligned to 64, or to NULL for none. Large
 * blocks come from a pool on huge pages, and small ones from malloc. It needs no GPU, and works in a
 * forked child. */
millpond_status millpond_host_alloc(size_t size, void **pointer);

/* Frees such a block, or nothing for NULL. Like free, it does not check the pointer. */
void millpond_host_free(void *pointer);

/* Gives that pool's idle pages back. It otherwise keeps up to a quarter of the machine's memory. */
millpond_status millpond_host_trim(void);

/* Set by nvcc's --default-stream per-thread. The library cannot see how its caller was built. */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
static inline millpond_stream millpond_own(millpond_stream stream) {
    return stream ? stream : (millpond_stream)2;
}
#define millpond_alloc(device, size, on, out) millpond_alloc(device, size, millpond_own(on), out)
#define millpond_alloc_growable(device, size, on, out) \
    millpond_alloc_growable(device, size, millpond_own(on), out)
#define millpond_export(block, on, outlasts, out) millpond_export(block, millpond_own(on), outlasts, out)
#define millpond_record_stream(block, stream) millpond_record_stream(block, millpond_own(stream))
#define millpond_record_device_stream(block, device, stream) \
    millpond_record_device_stream(block, device, millpond_own(stream))
#define millpond_group_alloc(group, size, on, at, out) \
    millpond_group_alloc(group, size, millpond_own(on), at, out)
#define millpond_open_stream(device, stream) millpond_open_stream(device, millpond_own(stream))
#define millpond_close_stream(stream) millpond_close_stream(millpond_own(stream))
#define millpond_begin_capture(group, stream) millpond_begin_capture(group, millpond_own(stream))
#define millpond_record_launch(group, stream) millpond_record_launch(group, millpond_own(stream))
#endif

#ifdef __cplusplus
}
#endif

#endif
