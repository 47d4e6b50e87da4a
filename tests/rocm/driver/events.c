// Events, by which the driver wakes the runtime: for finished work, for a fault and for a reset.
#include "driver.h"

#include <errno.h>
#include <stdatomic.h>

static struct event {
    uint32_t type;
    bool resets_itself;
    atomic_bool is_set;
} events[KFD_SIGNAL_EVENT_LIMIT];
static atomic_uint last_id;

int create_event(struct kfd_ioctl_create_event_args *args) {
    uint32_t id = ++last_id;
    if (id >= KFD_SIGNAL_EVENT_LIMIT) {
        errno = ENOMEM;
        return -1;
    }
    events[id].type = args->event_type;
    events[id].resets_itself = args->auto_reset;
    args->event_id = args->event_slot_index = args->event_trigger_data = id;
    args->event_page_offset = OFFSET_TAG;
    return 0;
}

void set_event(uint32_t id, bool is_set) {
    if (id < KFD_SIGNAL_EVENT_LIMIT) events[id].is_set = is_set;
}

void set_events_of_type(uint32_t type) {
    for (uint32_t id = 1; id < KFD_SIGNAL_EVENT_LIMIT; id++)
        if (events[id].type == type) set_event(id, true);
}

static bool deliver(struct kfd_event_data *awaited) {
    struct event *event = &events[awaited->event_id];
    if (!(event->resets_itself ? atomic_exchange(&event->is_set, false) : event->is_set)) return false;
    if (event->type == KFD_IOC_EVENT_MEMORY) {
        // As on a real card, one bug faults at another address and for another reason each time.
        uint64_t chance = nanoseconds() / 1000;
        awaited->memory_exception_data = (struct kfd_hsa_memory_exception_data){
            .gpu_id = GPU_ID,
            .va = chance % 4 << 12,
            .failure = {.NotPresent = chance % 3 == 0, .ReadOnly = chance % 3 == 1},
        };
    }
    if (event->type == KFD_IOC_EVENT_HW_EXCEPTION)
        awaited->hw_exception_data = (struct kfd_hsa_hw_exception_data){.gpu_id = GPU_ID, .memory_lost = true};
    return true;
}

int wait_for_events(struct kfd_ioctl_wait_events_args *args) {
    struct kfd_event_data *awaited = (void *)args->events_ptr;
    uint64_t deadline = nanoseconds() + args->timeout * 1000000ULL;
    args->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
    while (true) {
        for (uint32_t n = 0; n < args->num_events; n++)
            if (deliver(&awaited[n])) args->wait_result = KFD_IOC_WAIT_RESULT_COMPLETE;
        if (args->wait_result == KFD_IOC_WAIT_RESULT_COMPLETE || nanoseconds() >= deadline) return 0;
        nap();
    }
}
