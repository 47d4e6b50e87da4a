// The system calls by which the runtime reaches /dev/kfd.
#include "driver.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MOST_QUEUES 256
#define PC_SAMPLING 0x85  // a request of AMD's own driver, which the kernel's header lacks

static struct queue queues[MOST_QUEUES];
static pthread_t engines[MOST_QUEUES];

uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

void nap(void) { usleep(1000); }

static int refuse(int reason) {
    errno = reason;
    return -1;
}

static int get_version(struct kfd_ioctl_get_version_args *args) {
    *args = (struct kfd_ioctl_get_version_args){.major_version = 1, .minor_version = 13};
    return 0;
}

static int get_apertures(struct kfd_ioctl_get_process_apertures_new_args *args) {
    struct kfd_process_device_apertures *first = (void *)args->kfd_process_device_apertures_ptr;
    if (args->num_of_nodes)
        *first = (struct kfd_process_device_apertures){
            .gpu_id = GPU_ID,
            .lds_base = 1ULL << 48,
            .lds_limit = (1ULL << 48) + UINT32_MAX,
            .scratch_base = 2ULL << 48,
            .scratch_limit = (2ULL << 48) + UINT32_MAX,
            .gpuvm_base = 1 << 16,
            .gpuvm_limit = (1ULL << 47) - 1,
        };
    args->num_of_nodes = 1;
    return 0;
}

static int get_clocks(struct kfd_ioctl_get_clock_counters_args *args) {
    args->system_clock_freq = 1000000000;
    args->system_clock_counter = args->cpu_clock_counter = args->gpu_clock_counter = nanoseconds();
    return 0;
}

static int allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args) {
    static atomic_ulong last_handle;
    if (args->size > MEMORY_BYTES) return refuse(ENOMEM);
    args->handle = ++last_handle;
    args->mmap_offset = OFFSET_TAG;
    // The runtime has only reserved these addresses, and our engines are threads that have to reach them.
    if (args->va_addr && (args->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM))
        return mprotect((void *)args->va_addr, args->size, PROT_READ | PROT_WRITE);
    return 0;
}

// Unmapping has the same arguments.
static int map_to_gpu(struct kfd_ioctl_map_memory_to_gpu_args *args) {
    args->n_success = args->n_devices;
    return 0;
}

static int create_queue(struct kfd_ioctl_create_queue_args *args) {
    static atomic_uint count;
    uint32_t id = count++;
    if (id >= MOST_QUEUES) return refuse(ENOMEM);
    queues[id] = (struct queue){
        .ring = (void *)args->ring_base_address,
        .ring_bytes = args->ring_size,
        .read_position = (void *)args->read_pointer_address,
        .write_position = (void *)args->write_pointer_address,
    };
    args->queue_id = id;
    args->doorbell_offset = OFFSET_TAG + id * sizeof(uint64_t);  // nothing listens to it: the engines poll
    bool computes = args->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL;
    int error = pthread_create(&engines[id], NULL, computes ? run_compute_queue : run_dma_queue, &queues[id]);
    return error ? refuse(error) : 0;
}

static int destroy_queue(struct kfd_ioctl_destroy_queue_args *args) {
    queues[args->queue_id].destroyed = true;
    return pthread_join(engines[args->queue_id], NULL);
}

#define REQUEST(name) _IOC_NR(AMDKFD_IOC_##name)

int ioctl(int fd, unsigned long request, void *args) {
    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE || !_IOC_SIZE(request)) return syscall(SYS_ioctl, fd, request, args);
    switch (_IOC_NR(request)) {
    case REQUEST(GET_VERSION): return get_version(args);
    case REQUEST(GET_PROCESS_APERTURES_NEW): return get_apertures(args);
    case REQUEST(GET_CLOCK_COUNTERS): return get_clocks(args);
    case REQUEST(ALLOC_MEMORY_OF_GPU): return allocate(args);
    case REQUEST(MAP_MEMORY_TO_GPU):
    case REQUEST(UNMAP_MEMORY_FROM_GPU): return map_to_gpu(args);
    case REQUEST(CREATE_QUEUE): return create_queue(args);
    case REQUEST(DESTROY_QUEUE): return destroy_queue(args);
    case REQUEST(CREATE_EVENT): return create_event(args);
    case REQUEST(WAIT_EVENTS): return wait_for_events(args);
    case REQUEST(SET_EVENT):
    case REQUEST(RESET_EVENT):
        set_event(((struct kfd_ioctl_set_event_args *)args)->event_id, _IOC_NR(request) == REQUEST(SET_EVENT));
        return 0;
    case REQUEST(AVAILABLE_MEMORY):
        ((struct kfd_ioctl_get_available_memory_args *)args)->available = MEMORY_BYTES;
        return 0;
    case REQUEST(SET_XNACK_MODE):
        ((struct kfd_ioctl_set_xnack_mode_args *)args)->xnack_enabled = 0;
        return 0;
    case REQUEST(SVM):
    case PC_SAMPLING: return refuse(EINVAL);  // as on a kernel without them
    default: return 0;                        // the rest only tell the driver something
    }
}

// Whatever is mapped from the device becomes plain memory.
void *mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset) {
    if (fd < 0 || (offset & (0xffULL << 48)) != OFFSET_TAG)
        return (void *)syscall(SYS_mmap, address, bytes, protection, flags, fd, offset);
    int plain = (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return (void *)syscall(SYS_mmap, address, bytes, PROT_READ | PROT_WRITE, plain, -1, 0L);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));
