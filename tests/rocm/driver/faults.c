// The planted faults. SIMULATED_FAULT is stall, reset or fault, and strikes DMA transfers from SIMULATED_BYTES up.
// Each kernel takes SIMULATED_KERNEL_MS, and the one whose number is SIMULATED_STUCK_KERNEL, from 1, never ends.
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// In the simulated machine /dev/kmsg is a plain file.
static void log_as_the_kernel(const char *words) {
    FILE *log = fopen("/dev/kmsg", "a");
    if (!log) return;
    fprintf(log, "3,1,%lu,-;amdgpu 0000:03:00.0: amdgpu: %s\n", nanoseconds() / 1000, words);
    fclose(log);
}

bool transfer_fails(uint64_t bytes) {
    const char *kind = getenv("SIMULATED_FAULT"), *least = getenv("SIMULATED_BYTES");
    if (!kind || !least || bytes < strtoull(least, NULL, 10)) return false;
    if (strcmp(kind, "reset") == 0) {
        log_as_the_kernel("GPU reset begin!");
        set_events_of_type(KFD_IOC_EVENT_HW_EXCEPTION);
    } else if (strcmp(kind, "fault") == 0) {
        log_as_the_kernel("[mmhub] page fault (src_id:0 ring:24 vmid:8 pasid:9)");
        set_events_of_type(KFD_IOC_EVENT_MEMORY);
    }
    return true;
}

bool kernel_ends(void) {
    static _Atomic long begun;
    const char *milliseconds = getenv("SIMULATED_KERNEL_MS"), *stuck = getenv("SIMULATED_STUCK_KERNEL");
    if (milliseconds) usleep(1000 * atol(milliseconds));
    return !stuck || ++begun != atol(stuck);
}
