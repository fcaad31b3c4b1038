/* millpond: pooled CUDA memory for C, C++ and PyTorch.
 *
 * Each device has one pool, made at its first use with the settings in MILLPOND_CONF, in the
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

/* A cudaStream_t or CUstream. NULL and cudaStreamLegacy are the default stream, and
 * cudaStreamPerThread is refused. Pass any other to millpond_close_stream before destroying it. */
typedef struct CUstream_st *millpond_stream;

/* Take any status that you do not know for a failure. */
typedef enum millpond_status {
    MILLPOND_OK = 0,
    MILLPOND_OUT_OF_MEMORY = 1,
    MILLPOND_INVALID = 2,     /* A bad argument, or a mistake in MILLPOND_CONF. */
    MILLPOND_UNAVAILABLE = 3, /* No driver, or no such device. */
    MILLPOND_UNSUPPORTED = 4,
    MILLPOND_DEVICE_ERROR = 5,
    MILLPOND_INTERNAL_ERROR = 6, /* A bug in this library. */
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
} millpond_stats;

/* Sets *pointer to `size` bytes for work on `stream`, aligned to 256. It is NULL after a failure,
 * and for no bytes. A stream that is capturing a graph is refused. */
millpond_status millpond_alloc(int device, size_t size, millpond_stream stream, void **pointer);

/* Frees a block, or nothing for NULL. Work may still be queued on its own stream and on those
 * recorded for it. An address at which no live block starts is MILLPOND_INVALID. */
millpond_status millpond_free(void *pointer);

/* Says that work on `stream` uses the block too, so that it is not reused before that work ends.
 * This orders no streams. NULL is the default stream of the block's own device. Another device's
 * stream is accepted once that device has a pool, and the block's free then waits for it. */
millpond_status millpond_record_stream(void *pointer, millpond_stream stream);

/* Stops using `stream`, which may then be destroyed. Its blocks stay valid. */
millpond_status millpond_close_stream(millpond_stream stream);

/* Fills *stats. Pass sizeof(millpond_stats), which lets later versions add fields. Those that an
 * older library does not know are zero. */
millpond_status millpond_get_stats(int device, millpond_stats *stats, size_t size);

/* Starts the peaks again from the present values. */
millpond_status millpond_reset_peaks(int device);

/* Gives idle memory back to the device, waiting for queued work. `released` may be NULL. */
millpond_status millpond_trim(int device, uint64_t *released);

/* Marks the end of one iteration of the main loop, for planned pools and recordings. */
millpond_status millpond_end_step(int device);

/* Why this thread's last failed call failed, or "". It lasts until the thread's next failure. */
const char *millpond_last_error(void);

/* The hooks of PyTorch's CUDAPluggableAllocator. PyTorch takes no error from them, so alloc and
 * record_stream print the cause of a failure and abort. */
void *millpond_torch_alloc(size_t size, int device, millpond_stream stream);
void millpond_torch_free(void *pointer, size_t size, int device, millpond_stream stream);
void millpond_torch_record_stream(void *pointer, millpond_stream stream);
void millpond_torch_empty_cache(void);

#ifdef __cplusplus
}
#endif

#endif
