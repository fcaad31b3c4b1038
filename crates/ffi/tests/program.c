/* Uses the library as a C program does, on the CUDA test driver. The argument names a scenario. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "millpond.h"

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(millpond_stream *stream, unsigned flags);
int cuStreamDestroy_v2(millpond_stream stream);
int cuStreamSynchronize(millpond_stream stream);
int cuStreamQuery(millpond_stream stream);
int cuStreamBeginCapture_v2(millpond_stream stream, int mode);
int cuStreamEndCapture(millpond_stream stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, millpond_stream stream);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, millpond_stream stream);
int cuStreamWaitEvent(millpond_stream stream, void *event, unsigned flags);
int cuGreenCtxCreate(void **green, void *description, int device, unsigned flags);
int cuGreenCtxStreamCreate(millpond_stream *stream, void *green, unsigned flags, int priority);
int cuGreenCtxDestroy(void *green);
int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, millpond_stream stream);
int cuMemsetD8Async(uintptr_t to, unsigned char byte, size_t size, millpond_stream stream);
int cuMemcpyDtoHAsync_v2(void *to, uintptr_t from, size_t size, millpond_stream stream);
const char *millpond_test_driver_control(const char *command);

#define MIB ((size_t)1 << 20)
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(millpond_last_error(), text))

static void check(int holds, const char *condition, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, millpond_last_error());
        exit(1);
    }
}

static millpond_stats stats(int device) {
    millpond_stats now;
    OK(millpond_get_stats(device, &now, sizeof now));
    CHECK(now.reserved == now.live + now.padding + now.pending + now.held + now.cached);
    return now;
}

/* Its work runs only when it is waited for. Its device's context is left current. */
static millpond_stream slow_stream(int device) {
    void *context;
    millpond_stream stream;
    char command[64];
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, 1));
    snprintf(command, sizeof command, "hold %zu", (size_t)stream);
    OK(*millpond_test_driver_control(command));
    return stream;
}

static int first_byte(void *block, millpond_stream stream) {
    unsigned char byte = 0;
    OK(cuMemcpyDtoHAsync_v2(&byte, (uintptr_t)block, 1, stream));
    OK(cuStreamSynchronize(stream));
    return byte;
}

static void statistics(void) {
    void *block, *again;
    uint64_t released, words[24];
    OK(millpond_alloc(0, 1000, NULL, &block));
    CHECK(block && (uintptr_t)block % 256 == 0);
    OK(millpond_free(block));
    /* cudaStreamLegacy is the same stream as NULL. */
    OK(millpond_alloc(0, 1000, (millpond_stream)1, &again));
    CHECK(again == block);
    OK(millpond_end_step(0));
    millpond_stats now = stats(0);
    CHECK(now.live == 1000 && now.active == 1 && now.allocations == 2 && now.frees == 1);
    CHECK(now.hits == 1 && now.device_calls > 0 && now.limit == UINT64_MAX);
    CHECK(stats(1).allocations == 0);

    /* Programs that were built with a shorter struct, and with a longer one. */
    memset(words, 0xff, sizeof words);
    OK(millpond_get_stats(0, (millpond_stats *)words, 16));
    CHECK(words[1] == 1000 && words[2] == UINT64_MAX);
    OK(millpond_get_stats(0, (millpond_stats *)words, sizeof words));
    CHECK(words[23] == 0);

    OK(millpond_free(again));
    OK(millpond_trim(0, &released));
    CHECK(released == now.reserved && stats(0).reserved == 0 && stats(0).peak_live == 1000);
    OK(millpond_reset_peaks(0));
    CHECK(stats(0).peak_live == 0 && stats(0).peak_reserved == 0);
}

/* Under limit=64MiB. */
static void mistakes(void) {
    void *block, *other, *graph;
    OK(*millpond_last_error());
    OK(millpond_alloc(0, MIB, NULL, &block));
    other = block;
    FAILS(millpond_alloc(0, 64 * MIB, NULL, &other), MILLPOND_OUT_OF_MEMORY, "limit of 64");
    CHECK(!other && stats(0).failures == 1 && stats(0).limit == 64 * MIB);
    FAILS(millpond_alloc(0, SIZE_MAX, NULL, &other), MILLPOND_OUT_OF_MEMORY, "cuda:0");
    FAILS(millpond_alloc(-1, 1, NULL, &other), MILLPOND_INVALID, "-1");
    FAILS(millpond_alloc(9, 1, NULL, &other), MILLPOND_UNAVAILABLE, "cuda:9");
    FAILS(millpond_alloc(0, 1, NULL, NULL), MILLPOND_INVALID, "null");
    FAILS(millpond_get_stats(0, NULL, 8), MILLPOND_INVALID, "null");
    FAILS(millpond_alloc(0, 1, slow_stream(1), &other), MILLPOND_INVALID, "primary context");

    millpond_stream capturing = slow_stream(0);
    OK(cuStreamBeginCapture_v2(capturing, 0));
    FAILS(millpond_alloc(0, 1, capturing, &other), MILLPOND_UNSUPPORTED, "graph");
    OK(cuStreamEndCapture(capturing, &graph));

    FAILS(millpond_free((char *)block + 1), MILLPOND_INVALID, "no live block");
    OK(millpond_free(block));
    FAILS(millpond_free(block), MILLPOND_INVALID, "no live block");
    FAILS(millpond_record_stream(block, NULL), MILLPOND_INVALID, "no live block");
    OK(millpond_alloc(0, 0, NULL, &block));
    CHECK(!block);
    OK(millpond_free(NULL));
    CHECK(stats(0).active == 0);
}

static void streams(void) {
    void *block, *kept;
    millpond_stream stream = slow_stream(0);
    OK(millpond_alloc(0, MIB, NULL, &block));
    OK(millpond_alloc(0, MIB, stream, &kept));
    OK(millpond_record_stream(block, stream));
    OK(cuMemsetD8Async((uintptr_t)block, 1, MIB, stream));
    OK(millpond_free(block));
    CHECK(stats(0).pending == MIB);
    OK(millpond_close_stream(stream));
    OK(cuStreamDestroy_v2(stream));
    OK(millpond_free(kept));
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void two_devices(void) {
    void *block, *theirs;
    millpond_stream guest = slow_stream(1);
    OK(millpond_alloc(0, MIB, NULL, &block));
    OK(millpond_alloc(1, 2 * MIB, guest, &theirs));
    CHECK(stats(0).live == MIB && stats(1).live == 2 * MIB);
    OK(millpond_record_stream(block, guest));
    OK(cuMemsetD8Async((uintptr_t)theirs, 1, MIB, guest));
    CHECK(cuStreamQuery(guest) != 0);
    OK(millpond_free(block));
    CHECK(cuStreamQuery(guest) != 0 && stats(0).pending == MIB);
    OK(millpond_trim(0, NULL));
    OK(cuStreamQuery(guest));
    OK(millpond_free(theirs));
    CHECK(stats(0).live == 0 && stats(1).live == 0);
}

static void peers(void) {
    millpond_stream theirs = slow_stream(1);
    void *before, *after;
    OK(millpond_alloc(0, 4 * MIB, NULL, &before));
    FAILS(millpond_enable_peer_access(0, 2), MILLPOND_UNAVAILABLE, "no cuda:2");
    OK(millpond_enable_peer_access(0, 1));
    OK(millpond_alloc(0, 4 * MIB, NULL, &after));
    OK(cuMemsetD8Async((uintptr_t)before, 1, 4 * MIB, theirs));
    OK(cuMemsetD8Async((uintptr_t)after, 2, 4 * MIB, NULL));
    OK(millpond_record_device_stream(before, 1, theirs));
    OK(millpond_record_device_stream(after, 1, NULL));
    OK(millpond_free(before));
    OK(millpond_free(after));
    /* The driver refuses to unmap bytes that queued work uses. */
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void pinned(void) {
    millpond_stream stream = slow_stream(0);
    void *source, *next, *target;
    millpond_group group;
    OK(millpond_alloc(0, MIB, stream, &target));
    OK(millpond_alloc(MILLPOND_PINNED, MIB, NULL, &source));
    memset(source, 1, MIB);
    OK(cuMemcpyDtoDAsync_v2((uintptr_t)target, (uintptr_t)source, MIB, stream));
    OK(millpond_record_stream(source, stream));
    OK(millpond_free(source));
    OK(millpond_alloc(MILLPOND_PINNED, MIB, NULL, &next));
    memset(next, 2, MIB);
    CHECK(first_byte(target, stream) == 1);
    CHECK(stats(MILLPOND_PINNED).live == MIB && stats(0).live == MIB);
    FAILS(millpond_create_group(MILLPOND_PINNED, &group), MILLPOND_INVALID, "no graph groups");
}

static void host(void) {
    for (size_t size = 1; size < 64 * MIB; size *= 40) {
        void *block;
        OK(millpond_host_alloc(size, &block));
        CHECK((uintptr_t)block % 64 == 0);
        memset(block, 1, size);
        millpond_host_free(block);
    }
    void *none = &none;
    FAILS(millpond_host_alloc(SIZE_MAX - 1, &none), MILLPOND_OUT_OF_MEMORY, "no room");
    CHECK(!none);
    millpond_host_free(NULL);
    OK(millpond_host_trim());
}

static int64_t sum_of_changes(void) {
    int64_t sum = 0;
    millpond_change change;
    do {
        OK(millpond_next_change(0, &change));
        sum += change.bytes;
    } while (change.bytes);
    return sum;
}

static void limits(void) {
    void *block, *refused;
    CHECK(sum_of_changes() == 0);
    OK(millpond_set_limit(0, 32 * MIB));
    OK(millpond_alloc(0, 20 * MIB, NULL, &block));
    FAILS(millpond_alloc(0, 20 * MIB, NULL, &refused), MILLPOND_OUT_OF_MEMORY, "limit of 32");
    CHECK(sum_of_changes() == 20 * MIB);
    OK(millpond_free(block));
    OK(millpond_set_limit(0, 0));
    CHECK(sum_of_changes() == -20 * (int64_t)MIB);
    OK(millpond_set_limit(0, UINT64_MAX));
    OK(millpond_alloc(0, 40 * MIB, NULL, &block));
}

static void count_held(void *bytes, const millpond_extent *extent) {
    *(uint64_t *)bytes += extent->state == MILLPOND_HELD && extent->group ? extent->size : 0;
}

static void warm_up(void) {
    millpond_stream first = slow_stream(0), second = slow_stream(0);
    void *block, *again, *refused;
    millpond_group group;
    uint64_t held = 0;
    OK(millpond_create_group(0, &group));
    OK(millpond_group_alloc(group, 4 * MIB, first, NULL, &block));
    OK(cuMemsetD8Async((uintptr_t)block, 1, 4 * MIB, first));
    OK(millpond_free(block));
    OK(millpond_end_capture(group));
    OK(millpond_list_freed(0, count_held, &held));
    CHECK(held == 4 * MIB);

    OK(millpond_group_alloc(group, MIB, second, (char *)block + MIB, &again));
    FAILS(millpond_group_alloc(group, 2 * MIB, second, block, &refused), MILLPOND_INVALID, "scratch");
    OK(cuMemsetD8Async((uintptr_t)again, 2, MIB, second));
    CHECK(again == (char *)block + MIB && first_byte(again, second) == 2);
    OK(cuStreamSynchronize(first));
    CHECK(first_byte(again, second) == 2);
}

static void unknown_codes(void) {
    void *block;
    millpond_stream stream = slow_stream(0);
    OK(*millpond_test_driver_control("fail cuStreamGetCtx 1 12345"));
    FAILS(millpond_alloc(0, 1, stream, &block), MILLPOND_DEVICE_ERROR, "12345");
    OK(millpond_alloc(0, 1, stream, &block));
    OK(*millpond_test_driver_control("fail cuStreamIsCapturing 1 12345"));
    FAILS(millpond_alloc(0, 1, stream, &block), MILLPOND_DEVICE_ERROR, "12345");
    OK(*millpond_test_driver_control("capture-status 77"));
    FAILS(millpond_alloc(0, 1, stream, &block), MILLPOND_DEVICE_ERROR, "77");
}

/* Under pool=planned. */
static void steps(void) {
    for (int step = 0; step < 20; step++) {
        void *blocks[3];
        for (int at = 0; at < 3; at++) OK(millpond_alloc(0, (at + 1) * 4 * MIB, NULL, &blocks[at]));
        for (int at = 0; at < 3; at++) OK(millpond_free(blocks[at]));
        OK(millpond_end_step(0));
    }
    CHECK(stats(0).planned > 0);
}

/* Asks for four holes' worth in one block, which only stitching serves with no growth. */
static void fragments(uint64_t paging) {
    void *holes[4], *walls[4], *large;
    millpond_stream stream = slow_stream(0);
    for (int at = 0; at < 4; at++) {
        OK(millpond_alloc(0, 8 * MIB, stream, &holes[at]));
        OK(millpond_alloc(0, 2 * MIB, stream, &walls[at]));
        OK(cuMemsetD8Async((uintptr_t)holes[at], 1, 8 * MIB, stream));
        OK(cuMemsetD8Async((uintptr_t)walls[at], 2, 2 * MIB, stream));
    }
    for (int at = 0; at < 4; at++) OK(millpond_free(holes[at]));
    OK(millpond_alloc(0, 32 * MIB, stream, &large));
    OK(cuMemsetD8Async((uintptr_t)large, 3, 32 * MIB, stream));
    CHECK(stats(0).paging == paging);
    if (paging == MILLPOND_PAGING_STITCH) {
        CHECK(stats(0).reserved == 40 * MIB);
        /* The block is known by the address of its stitch alone. */
        for (int at = 0; at < 4; at++) FAILS(millpond_free(holes[at]), MILLPOND_INVALID, "no live");
    }
    for (size_t at = 0; at < 32; at++) CHECK(first_byte((char *)large + at * MIB, stream) == 3);
    OK(millpond_record_stream(large, NULL));
    OK(millpond_free(large));
    for (int at = 0; at < 4; at++) {
        CHECK(first_byte(walls[at], stream) == 2);
        OK(millpond_free(walls[at]));
    }
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void stitch(void) { fragments(MILLPOND_PAGING_STITCH); }
static void move(void) { fragments(MILLPOND_PAGING_MOVE); }
static void off(void) { fragments(MILLPOND_PAGING_OFF); }

static void *filled(size_t size, unsigned char byte, millpond_stream stream) {
    void *block;
    OK(millpond_alloc(0, size, stream, &block));
    OK(cuMemsetD8Async((uintptr_t)block, byte, size, stream));
    return block;
}

static int has_waited(void) {
    const char *calls = millpond_test_driver_control("calls");
    return strstr(calls, "cuCtxSynchronize") || strstr(calls, "cuEventSynchronize") ||
           strstr(calls, "cuStreamWaitEvent");
}

static void open_streams(void) {
    millpond_stream streams[4];
    char before[4096];
    void *block;
    for (int at = 0; at < 4; at++) OK(millpond_open_stream(0, streams[at] = slow_stream(0)));
    for (int turn = 0; turn < 8; turn++) {
        OK(millpond_free(filled(16 * MIB, 1, streams[turn % 4])));
        OK(cuStreamSynchronize(streams[turn % 4]));
    }
    CHECK(stats(0).peak_reserved == 16 * MIB && !has_waited());
    snprintf(before, sizeof before, "%s", millpond_test_driver_control("calls"));
    OK(millpond_alloc(0, 16 * MIB, streams[3], &block));
    OK(millpond_free(block));
    OK(strcmp(before, millpond_test_driver_control("calls")));
}

/* Under limit=64MiB. */
static void vanishing(void) {
    millpond_stream gone = slow_stream(0), other = slow_stream(0);
    OK(*millpond_test_driver_control("reuse-streams"));
    void *kept = filled(MIB, 1, gone), *marked = filled(MIB, 1, other);
    OK(millpond_record_stream(marked, gone));
    OK(millpond_free(filled(16 * MIB, 1, gone)));
    OK(cuStreamDestroy_v2(gone));
    OK(millpond_free(kept));
    OK(millpond_free(marked));
    OK(millpond_free(filled(16 * MIB, 2, other)));

    /* The old stream's write is still to come, and must not land in this block. */
    CHECK(slow_stream(0) == gone);
    void *block = filled(16 * MIB, 3, gone);
    CHECK(first_byte(block, gone) == 3 && !has_waited());
    OK(*millpond_test_driver_control("finish"));
    CHECK(first_byte(block, gone) == 3);
    OK(millpond_free(block));
    OK(cuStreamDestroy_v2(gone));
    OK(millpond_free(filled(60 * MIB, 4, NULL)));
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void *on_own_stream(void *spelling) {
    void *block;
    slow_stream(0);
    OK(*millpond_test_driver_control("hold 2"));
    OK(millpond_alloc(0, 2 * MIB, spelling, &block));
    OK(cuMemsetD8Async((uintptr_t)block, 1, MIB, (millpond_stream)2));
    OK(millpond_free(block));
    return block;
}

/* Two threads with work queued share no bytes. `spelling` is how they name their own stream. */
static void two_threads(millpond_stream spelling) {
    pthread_t thread;
    void *ours = on_own_stream(spelling), *theirs;
    OK(pthread_create(&thread, NULL, on_own_stream, spelling));
    OK(pthread_join(thread, &theirs));
    CHECK(ours != theirs && on_own_stream(spelling) == ours && !has_waited());
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void per_thread(void) { two_threads((millpond_stream)2); }
static void built_per_thread(void) { two_threads(NULL); }

static void green(void) {
    void *context;
    millpond_stream stream;
    slow_stream(0);
    OK(cuGreenCtxCreate(&context, NULL, 0, 1));
    OK(cuGreenCtxStreamCreate(&stream, context, 1, 0));
    void *block, *marked = filled(MIB, 1, NULL);
    OK(millpond_alloc(0, MIB, stream, &block));
    OK(cuMemsetD8Async((uintptr_t)block, 2, MIB, stream));
    OK(millpond_record_stream(marked, stream));
    OK(cuGreenCtxDestroy(context));
    OK(millpond_free(block));
    OK(millpond_free(marked));
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void follow(millpond_stream later, millpond_stream earlier) {
    void *event;
    OK(cuEventCreate(&event, 2));
    OK(cuEventRecord(event, earlier));
    OK(cuStreamWaitEvent(later, event, 0));
}

static void groups(void) {
    millpond_stream origin = slow_stream(0), fork = slow_stream(0), launcher = slow_stream(0);
    void *output = filled(256, 0, origin), *graph, *executables[4];
    millpond_group group;
    OK(millpond_create_group(0, &group));
    OK(millpond_record_launch(group, launcher));
    for (int at = 0; at < 4; at++) {
        OK(millpond_begin_capture(group, origin));
        OK(cuStreamBeginCapture_v2(origin, 0));
        follow(fork, origin);
        void *scratch = filled((at + 1) * 8 * MIB, at + 1, fork);
        OK(cuMemcpyDtoDAsync_v2((uintptr_t)output, (uintptr_t)scratch, 256, fork));
        OK(millpond_free(scratch));
        follow(origin, fork);
        OK(cuStreamEndCapture(origin, &graph));
        OK(millpond_end_capture(group));
        OK(cuGraphInstantiateWithFlags(&executables[at], graph, 0));
    }
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).held == 32 * MIB && stats(0).reserved == 34 * MIB);
    void *other = filled(32 * MIB, 9, fork);
    CHECK(first_byte(other, fork) == 9);
    for (int at = 0; at < 4; at++) {
        OK(cuGraphLaunch(executables[at], launcher));
        CHECK(first_byte(output, launcher) == at + 1 && first_byte(other, fork) == 9);
    }
    /* The test driver objects if the scratch goes under this launch. */
    OK(cuGraphLaunch(executables[3], launcher));
    OK(millpond_destroy_group(group));
    OK(millpond_free(other));
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).held == 0 && stats(0).reserved == 2 * MIB);
}

static void group_mistakes(void) {
    millpond_stream stream = slow_stream(0), stray = slow_stream(0);
    millpond_group group = 7;
    void *block, *graph;
    FAILS(millpond_create_group(9, &group), MILLPOND_UNAVAILABLE, "cuda:9");
    OK(millpond_destroy_group(group));
    FAILS(millpond_create_group(0, NULL), MILLPOND_INVALID, "null");
    OK(millpond_create_group(0, &group));
    FAILS(millpond_end_capture(group), MILLPOND_INVALID, "no capture");
    FAILS(millpond_begin_capture(group, NULL), MILLPOND_INVALID, "default stream");
    FAILS(millpond_begin_capture(group, slow_stream(1)), MILLPOND_INVALID, "primary context");
    OK(cuStreamBeginCapture_v2(stray, 2));
    CHECK(millpond_begin_capture(group, stray) == MILLPOND_UNSUPPORTED);
    OK(millpond_begin_capture(group, stream));
    OK(cuStreamBeginCapture_v2(stream, 0));
    FAILS(millpond_alloc(0, 1, stray, &block), MILLPOND_UNSUPPORTED, "millpond_begin_capture");
    FAILS(millpond_begin_capture(group, slow_stream(0)), MILLPOND_INVALID, "being recorded");
    FAILS(millpond_destroy_group(group), MILLPOND_INVALID, "capturing");
    CHECK(millpond_close_stream(stream) == MILLPOND_UNSUPPORTED);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuStreamEndCapture(stray, &graph));
    OK(millpond_end_capture(group));
    OK(millpond_destroy_group(group));
    FAILS(millpond_destroy_group(group), MILLPOND_INVALID, "no graph group");
}

static void forked(void) {
    millpond_stream streams[2] = {NULL, slow_stream(0)};
    void *block;
    int status;
    for (int at = 0; at < 2; at++) OK(millpond_free(filled(MIB, 1, streams[at])));
    if (fork() == 0) {
        for (int at = 0; at < 2; at++) {
            FAILS(millpond_alloc(0, MIB, streams[at], &block), MILLPOND_DEVICE_ERROR, "fork");
        }
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
}

/* Under limt=1GiB. */
static void bad_settings(void) {
    void *block;
    FAILS(millpond_check_settings(), MILLPOND_INVALID, "MILLPOND_CONF: setting \"limt\"");
    FAILS(millpond_alloc(0, 1, NULL, &block), MILLPOND_INVALID, "MILLPOND_CONF: setting \"limt\"");
}

/* Frees the block that `user` points at, once. */
static int evict(void *user, uint64_t size) {
    void **block = user;
    int had_one = *block != NULL;
    CHECK(size > 0 && stats(0).limit == 64 * MIB);
    OK(millpond_free(*block));
    *block = NULL;
    return had_one;
}

/* Under limit=64MiB. */
static void tags(void) {
    millpond_stream stream = slow_stream(0);
    int weights, cache, again;
    void *model, *entry, *block;
    OK(millpond_open_tag(0, "weights", &weights));
    OK(millpond_open_tag(0, "cache", &cache));
    OK(millpond_open_tag(cache, "weights", &again));
    CHECK(again == weights && cache != weights);
    FAILS(millpond_open_tag(0, "", &again), MILLPOND_INVALID, "needs a name");
    FAILS(millpond_resume(again), MILLPOND_INVALID, "-1");
    FAILS(millpond_resume(weights + 1), MILLPOND_INVALID, "no open tag");
    OK(millpond_alloc(weights, 24 * MIB, stream, &model));
    OK(millpond_alloc(cache, 24 * MIB, stream, &entry));
    OK(cuMemsetD8Async((uintptr_t)model, 7, 24 * MIB, stream));
    OK(cuMemsetD8Async((uintptr_t)entry, 8, 24 * MIB, stream));
    FAILS(millpond_alloc(0, 24 * MIB, stream, &block), MILLPOND_OUT_OF_MEMORY, "\"cache\"");

    OK(millpond_pause(weights, 1));
    OK(millpond_pause(cache, 0));
    millpond_stats now = stats(weights);
    CHECK(now.is_paused && now.paused == 24 * MIB && now.kept == 24 * MIB && !now.device_reserved);
    CHECK(stats(MILLPOND_PINNED).live == 24 * MIB);
    FAILS(millpond_alloc(cache, 1, stream, &block), MILLPOND_PAUSED, "resume");
    block = filled(64 * MIB, 9, stream);
    FAILS(millpond_resume(weights), MILLPOND_OUT_OF_MEMORY, "to resume");
    OK(millpond_set_handler(0, evict, &block));
    OK(millpond_resume(weights));
    OK(millpond_resume(cache));
    CHECK(!block && first_byte(model, stream) == 7 && first_byte(entry, stream) == 0);
    CHECK(stats(0).device_reserved == 48 * MIB + stats(0).reserved);
    CHECK(stats(MILLPOND_PINNED).live == 0);
}

static void tagged_groups(void) {
    millpond_stream stream = slow_stream(0);
    void *source = filled(2 * MIB, 5, stream), *output, *graph, *executable, *block;
    millpond_group group;
    int tag;
    OK(millpond_open_tag(0, "graphs", &tag));
    OK(millpond_create_group(tag, &group));
    OK(millpond_begin_capture(group, stream));
    OK(cuStreamBeginCapture_v2(stream, 0));
    FAILS(millpond_alloc(0, 1, stream, &block), MILLPOND_UNSUPPORTED, "another tag");
    OK(millpond_alloc(tag, 256, stream, &output));
    OK(millpond_record_stream(source, stream));
    OK(cuMemcpyDtoDAsync_v2((uintptr_t)output, (uintptr_t)source, 256, stream));
    OK(millpond_free(source));
    OK(cuStreamEndCapture(stream, &graph));
    OK(millpond_end_capture(group));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(millpond_free(filled(2 * MIB, 6, stream)));
    OK(millpond_pause(tag, 0));
    OK(millpond_trim(0, NULL));
    OK(millpond_resume(tag));
    OK(cuGraphLaunch(executable, stream));
    CHECK(first_byte(output, stream) == 5);
    OK(cuGraphLaunch(executable, stream));
    OK(millpond_destroy_group(group));
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 0);
}

static void growable(void) {
    millpond_stream stream = slow_stream(0);
    void *parent, *child, *small;
    size_t shared;
    OK(millpond_alloc_growable(0, 64 * MIB, stream, &parent));
    OK(millpond_resize(parent, 5 * MIB));
    OK(cuMemsetD8Async((uintptr_t)parent, 1, 5 * MIB, stream));
    FAILS(millpond_resize(parent, 65 * MIB), MILLPOND_INVALID, "out of bounds");
    FAILS(millpond_fork(parent, 6 * MIB, 64 * MIB, &child, NULL), MILLPOND_INVALID, "bounds");
    OK(millpond_fork(parent, 5 * MIB, 64 * MIB, &child, &shared));
    CHECK(shared == 4 * MIB && stats(0).reserved == 8 * MIB);
    OK(millpond_fork(parent, 100, 1000, &small, &shared));
    OK(cuMemsetD8Async((uintptr_t)parent + 4 * MIB, 2, MIB, stream));
    CHECK(shared == 0 && first_byte(small, stream) == 1);
    OK(millpond_free(small));
    OK(millpond_free(parent));
    CHECK(first_byte(child, stream) == 1 && first_byte((char *)child + 4 * MIB, stream) == 1);
    OK(millpond_resize(child, 2 * MIB));
    OK(millpond_trim(0, NULL));
    CHECK(stats(0).reserved == 2 * MIB);
}

/* The other process is forked before either has touched CUDA, and is sent the handle by a pipe. */
static void share_on(int device) {
    char handle[MILLPOND_HANDLE_SIZE], again[MILLPOND_HANDLE_SIZE];
    int is_host = device == MILLPOND_SHAREABLE_HOST, to_child[2], to_parent[2], status;
    void *block, *other;
    size_t size;
    millpond_stream stream;
    OK(pipe(to_child) || pipe(to_parent));
    if (fork() == 0) {
        close(to_child[1]);
        CHECK(read(to_child[0], handle, sizeof handle) == sizeof handle);
        OK(millpond_import(device, handle, &block, &size));
        CHECK(size == 3 * MIB && (is_host ? *(char *)block : first_byte(block, slow_stream(0))) == 1);
        FAILS(millpond_import(device, handle, &other, NULL), MILLPOND_INVALID, "stale");
        FAILS(millpond_export(block, NULL, 0, again), MILLPOND_UNSUPPORTED, "imported");
        OK(millpond_record_stream(block, NULL));
        CHECK(write(to_parent[1], handle, 1) == 1 && read(to_child[0], handle, 1) == 1);
        /* The driver refuses to unmap bytes that queued work uses. */
        OK(is_host ? *(char *)block != 1 : cuMemsetD8Async((uintptr_t)block, 2, size, slow_stream(0)));
        OK(millpond_free(block));
        _exit(*millpond_test_driver_control("violations"));
    }
    close(to_parent[1]);
    stream = is_host ? NULL : slow_stream(0);
    OK(millpond_alloc(device, 3 * MIB, stream, &block));
    OK(is_host ? !memset(block, 1, 3 * MIB) : cuMemsetD8Async((uintptr_t)block, 1, 3 * MIB, stream));
    OK(millpond_export(block, stream, 0, again));
    OK(millpond_export(block, stream, 1, handle));
    OK(strcmp(handle, again));
    OK(millpond_free(block));
    CHECK(write(to_child[1], handle, sizeof handle) == sizeof handle);
    CHECK(read(to_parent[0], again, 1) == 1 && (is_host || stats(device).live == 3 * MIB));
    CHECK(write(to_child[1], handle, 1) == 1 && wait(&status) > 0 && status == 0);
    CHECK(is_host || stats(device).live == 0);
    handle[20] = 0;
    FAILS(millpond_import(device, handle, &block, NULL), MILLPOND_INVALID, "not a whole handle");
}

static void sharing(void) { share_on(0); }

static void host_sharing(void) { share_on(MILLPOND_SHAREABLE_HOST); }

static void sharing_mistakes(void) {
    char handle[MILLPOND_HANDLE_SIZE];
    void *block, *imported, *graph;
    millpond_stream stream = slow_stream(0);
    millpond_group group;
    int own;
    OK(millpond_alloc(0, MIB, NULL, &block));
    FAILS(millpond_export(block, NULL, 0, handle), MILLPOND_UNSUPPORTED, "shareable pool");
    CHECK(!*handle);
    OK(millpond_open_tag(0, "shareable", &own));
    OK(millpond_alloc(own, MIB, NULL, &block));
    OK(millpond_export(block, NULL, 0, handle));
    FAILS(millpond_resize(block, 1), MILLPOND_UNSUPPORTED, "exported");
    OK(millpond_import(0, handle, NULL, NULL));
    OK(millpond_import(0, handle, &imported, NULL));
    OK(millpond_create_group(0, &group));
    OK(millpond_begin_capture(group, stream));
    OK(cuStreamBeginCapture_v2(stream, 0));
    FAILS(millpond_free(imported), MILLPOND_INVALID, "records a graph");
    OK(cuStreamEndCapture(stream, &graph));
    OK(millpond_end_capture(group));
    OK(millpond_free(imported));
    OK(millpond_free(block));
    CHECK(stats(own).reserved == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
#define SCENARIO(name) if (!strcmp(arguments[1], #name)) name(); else
    SCENARIO(statistics) SCENARIO(mistakes) SCENARIO(streams) SCENARIO(two_devices)
    SCENARIO(peers) SCENARIO(pinned) SCENARIO(host) SCENARIO(limits) SCENARIO(warm_up)
    SCENARIO(steps) SCENARIO(bad_settings)
    SCENARIO(unknown_codes) SCENARIO(stitch) SCENARIO(move) SCENARIO(off) SCENARIO(open_streams)
    SCENARIO(vanishing) SCENARIO(per_thread) SCENARIO(built_per_thread) SCENARIO(green)
    SCENARIO(groups) SCENARIO(group_mistakes) SCENARIO(forked)
    SCENARIO(tags) SCENARIO(tagged_groups) SCENARIO(growable) SCENARIO(sharing)
    SCENARIO(host_sharing) SCENARIO(sharing_mistakes) return 2;
    OK(*millpond_test_driver_control("violations"));
    return 0;
}
