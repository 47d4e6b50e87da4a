// The calls of libdrm_amdgpu that the runtime makes, since the simulated render node is an empty file.
#include "driver.h"

#include <string.h>
#include <unistd.h>

#include <drm/amdgpu_drm.h>
#include <libdrm/amdgpu.h>

struct amdgpu_device {
    int fd;
};

int amdgpu_device_initialize(int fd, uint32_t *major, uint32_t *minor, amdgpu_device_handle *handle) {
    static struct amdgpu_device device;
    device.fd = dup(fd);
    *handle = &device;
    *major = 3;
    *minor = 57;
    return 0;
}

int amdgpu_device_deinitialize(amdgpu_device_handle device) { return 0; }
int amdgpu_device_get_fd(amdgpu_device_handle device) { return device->fd; }
const char *amdgpu_get_marketing_name(amdgpu_device_handle device) { return "Simulated GPU"; }

int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info) {
    *info = (struct amdgpu_gpu_info){.family_id = AMDGPU_FAMILY_GC_11_0_0};
    return 0;
}

int amdgpu_query_info(amdgpu_device_handle device, unsigned what, unsigned bytes, void *answer) {
    memset(answer, 0, bytes);
    return 0;
}
