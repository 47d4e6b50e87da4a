// A compute queue of HSA's AQL packets. Barriers are honoured, and kernels are only reported as done.
#include "driver.h"

#include <stdatomic.h>
#include <stddef.h>

enum { VENDOR = 0, INVALID = 1, KERNEL = 2, BARRIER_AND = 3 };
enum { VENDOR_BARRIER_VALUE = 2 };
enum { EQUAL, NOT_EQUAL, LESS, AT_LEAST };

struct signal {
    int64_t kind;
    _Atomic int64_t value;
    uint64_t mailbox;
    uint32_t event_id, reserved;
    uint64_t began, ended;
};

struct packet {
    volatile uint8_t type;
    uint8_t fences, vendor_format, reserved[5];
    union {
        struct signal *dependencies[5];
        struct {
            struct signal *signal;
            int64_t value, mask;
            uint32_t condition;
        } barrier;
    };
    uint64_t also_reserved;
    struct signal *completion;
};
_Static_assert(sizeof(struct packet) == 64, "AQL's packet size");

static bool has_its_value(const struct packet *packet) {
    int64_t value = packet->barrier.signal->value & packet->barrier.mask;
    switch (packet->barrier.condition) {
    case EQUAL: return value == packet->barrier.value;
    case NOT_EQUAL: return value != packet->barrier.value;
    case LESS: return value < packet->barrier.value;
    default: return value >= packet->barrier.value;
    }
}

static bool is_ready(const struct packet *packet) {
    uint8_t type = packet->type;
    atomic_thread_fence(memory_order_acquire);  // the runtime writes the type last
    if (type == VENDOR && packet->vendor_format == VENDOR_BARRIER_VALUE && packet->barrier.signal)
        return has_its_value(packet);
    for (size_t n = 0; type == BARRIER_AND && n < 5; n++)
        if (packet->dependencies[n] && packet->dependencies[n]->value) return false;
    return type != INVALID;
}

static void complete(struct signal *signal) {
    bool wakes = signal->mailbox;
    uint32_t event_id = signal->event_id;
    signal->began = signal->ended = nanoseconds();
    signal->value--;  // from here on the runtime may free it
    if (wakes) set_event(event_id, true);
}

void *run_compute_queue(void *argument) {
    struct queue *queue = argument;
    while (!queue->destroyed) {
        uint64_t index = *queue->read_position;
        struct packet *packet = (void *)(queue->ring + index * sizeof *packet % queue->ring_bytes);
        if (index >= *queue->write_position || !is_ready(packet)) {
            nap();
            continue;
        }
        if (packet->type == KERNEL && !kernel_ends()) break;
        struct signal *completion = packet->completion;
        packet->type = INVALID;
        *queue->read_position = index + 1;
        if (completion) complete(completion);
    }
    return NULL;
}
