"""The files by which a kernel would show one AMD card. All of it is SIMULATED."""

from pathlib import Path

GPU_ID = 7001  # as in driver/driver.h
FIRST_SIMD = 2**31 + 4096
MES_FIRMWARE = "0x00000083"
BOOT_LINE = "root=UUID=0a1b2c3d ro quiet amdgpu.cwsr_enable=0 iommu=pt"

_LINKED = {"mem_banks_count": 1, "io_links_count": 1, "p2p_links_count": 0}
_CPU = {"cpu_cores_count": 2, "simd_count": 0, "caches_count": 0, "gfx_target_version": 0, **_LINKED}
_GPU = {
    "cpu_cores_count": 0,
    "simd_count": 80,
    "simd_id_base": FIRST_SIMD,
    "simd_per_cu": 2,
    "cu_per_simd_array": 10,
    "simd_arrays_per_engine": 2,
    "array_count": 4,
    "num_xcc": 1,
    "wave_front_size": 32,
    "max_waves_per_simd": 16,
    "max_slots_scratch_cu": 32,
    "lds_size_in_kb": 64,
    "caches_count": 1,
    "num_cp_queues": 8,
    "num_sdma_engines": 2,
    "num_sdma_queues_per_engine": 6,
    "max_engine_clk_fcompute": 2400,
    "capability": 0x2007A280,  # among other things, 64-bit doorbells
    "vendor_id": 0x1002,
    "device_id": 0x744C,
    "location_id": 0x300,
    "drm_render_minor": 128,
    "fw_version": 2150,
    "sdma_fw_version": 21,
    **_LINKED,
}


def write_hardware(folder: Path, target: int) -> None:
    """`target` is as the kernel gives it: 100301 is gfx1031."""
    topology = "sys/devices/virtual/kfd/kfd/topology"
    files = {
        f"{topology}/generation_id": 1,
        f"{topology}/system_properties": {"platform_oem": 0, "platform_id": 0, "platform_rev": 0},
        f"{topology}/nodes/0/gpu_id": 0,
        f"{topology}/nodes/0/properties": _CPU,
        f"{topology}/nodes/0/mem_banks/0/properties": {"heap_type": 0, "size_in_bytes": 2**34, "width": 64},
        f"{topology}/nodes/0/io_links/0/properties": {"type": 2, "node_from": 0, "node_to": 1, "weight": 20},
        f"{topology}/nodes/1/gpu_id": GPU_ID,
        f"{topology}/nodes/1/properties": {**_GPU, "gfx_target_version": target},
        f"{topology}/nodes/1/mem_banks/0/properties": {"heap_type": 1, "size_in_bytes": 2**33, "width": 256},
        f"{topology}/nodes/1/io_links/0/properties": {"type": 2, "node_from": 1, "node_to": 0, "weight": 20},
        f"{topology}/nodes/1/caches/0/properties": {
            "processor_id_low": FIRST_SIMD,
            "level": 1,
            "size": 32,
            "cache_line_size": 128,
            "type": 9,
        },
        "sys/class/drm/renderD128/device/fw_version/mes_fw_version": MES_FIRMWARE,
        "sys/module/amdgpu/initstate": "live",
        "sys/module/amdgpu/parameters/cwsr_enable": 0,
        "cmdline": BOOT_LINE,
        **dict.fromkeys(("dev/kfd", "dev/dri/renderD128", "dev/kmsg", "dev/shm/.keep"), ""),
    }
    for name, content in files.items():
        lines = [f"{key} {value}" for key, value in content.items()] if isinstance(content, dict) else [content]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    (folder / "sys/class/kfd").symlink_to("../devices/virtual/kfd")
