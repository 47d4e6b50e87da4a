// A SIMULATED amdgpu kernel driver, which is preloaded under ROCm's real user space.
//
// It carries out DMA copies. It reports kernels as done WITHOUT running them, so it shows nothing about values or
// speed. The GPU shares the process's address space: a GPU address is a pointer.
#pragma once
#define _GNU_SOURCE

#include <stdbool.h>
#include <stdint.h>

#include <linux/kfd_ioctl.h>

#define GPU_ID 7001  // as in the simulated sysfs
#define MEMORY_BYTES (8ULL << 30)
// The runtime maps /dev/kfd at offsets that the driver hands out. Ours all have this tag.
#define OFFSET_TAG (0x5dULL << 48)

struct queue {
    uint8_t *ring;
    uint64_t ring_bytes;
    volatile uint64_t *read_position, *write_position;
    volatile bool destroyed;
};

uint64_t nanoseconds(void);
void nap(void);

int create_event(struct kfd_ioctl_create_event_args *args);
void set_event(uint32_t id, bool is_set);
void set_events_of_type(uint32_t type);
int wait_for_events(struct kfd_ioctl_wait_events_args *args);

void *run_compute_queue(void *queue);
void *run_dma_queue(void *queue);

// Whether a DMA transfer of this size is to fail. If so, the failure has been raised.
bool transfer_fails(uint64_t bytes);
// Lets a kernel take its time, and returns whether it ever ends.
bool kernel_ends(void);
