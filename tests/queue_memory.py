"""The memory of a SIMULATED ROCm process, built by hand. tests/rocm has the real runtime's."""

import struct

import msgspec

from hangbisect.under_test.os.interface import MemoryRegion

PRODUCT = "Cijk_Alik_Bljk_HHS_BH_MT32x32x32_SN"
FILL = "fill"
RUNTIME = "/lib/libhsa-runtime64.so.1"
LIBRARY, HEAP, QUEUE, RING, ARGUMENTS, DMA, DMA_RING, LOADED = (number * 2**24 for number in range(1, 9))
DOORBELL, COPY_SIGNAL, LINK, URI, OWNER, CODE = (HEAP + 256 * number for number in (0, 1, 2, 3, 5, 8))
KERNELS = {FILL: 0x100, PRODUCT: 0x140}
RING_PACKETS = 64


def elf(symbols, notes=b""):
    names, table = b"\0", bytes(24)
    for name, value in symbols.items():
        table += struct.pack("<I4xQ8x", len(names), value)
        names += name.encode() + b"\0"
    body, sections = b"", b""
    for kind, content in ((3, names), (11, table), (7, notes)):
        sections += struct.pack("<4xI16xQQ24x", kind, 64 + len(body), len(content))
        body += content
    return struct.pack("<6s34xQ12xH2x", b"\x7fELF\x02\x01", 64 + len(body), 3) + body + sections


def code_object():
    def argument(offset, size, **more):
        fields = {"offset": offset, "size": size, "value_kind": "by_value", **more}
        return {f".{key}": value for key, value in fields.items()}

    listed = {
        FILL: [argument(0, 4), argument(8, 8, value_kind="hidden_block_count_x")],
        PRODUCT: [argument(0, 12, name="SizesFree", value_type="u96"), argument(12, 4, name="SizesSum")],
    }
    kernels = [{".args": args, ".name": name, ".symbol": f"{name}.kd"} for name, args in listed.items()]
    notes = b"AMDGPU\0\0" + msgspec.msgpack.encode({"amdhsa.kernels": kernels})
    return elf({f"{name}.kd": value for name, value in KERNELS.items()}, notes)


def dispatch(kernel, kind=2):
    return struct.pack("<B3x3H2x3I8xQQ16x", kind, 64, 1, 1, 768, 4, 1, LOADED + KERNELS[kernel], ARGUMENTS)


def barrier(signal):
    return struct.pack("<B7xQ48x", 3, signal)


class SimulatedMemory:
    """It has one compute queue, whose first packets are finished, and a DMA queue that may have a copy."""

    def __init__(self, unfinished, finished=2, copy_bytes=0):
        sizes = {LIBRARY: 8192, HEAP: 8192, QUEUE: 4096, RING: 4096, ARGUMENTS: 4096, DMA: 4096, DMA_RING: 2**23}
        kinds = {LIBRARY: ("file", RUNTIME), HEAP: ("heap",), QUEUE: ("device", "/dev/dri/renderD128")}
        self.regions = [MemoryRegion(at, at + size, *kinds.get(at, ("anonymous",))) for at, size in sizes.items()]
        self.contents = {at: bytearray(min(size, 8192)) for at, size in sizes.items()}
        self.files = {RUNTIME: elf({"_amdgpu_r_debug": 4096}).ljust(4096, b"\0")}
        self.written = []  # the ranges that mean something
        self.bytes_read = 0
        self.put(LIBRARY, self.files[RUNTIME])
        self.written.clear()
        self.put(LIBRARY + 4096, struct.pack("<8xQ", LINK))
        self.put(LINK, struct.pack("<4Q", LOADED, URI, 0, 0))
        self.put(URI, f"memory://1#offset={CODE:#x}&size={len(code_object())}".encode())
        self.put(CODE, code_object())
        self.put(ARGUMENTS, struct.pack("<4I", 384, 100, 1, 256))
        self.put(DOORBELL + 48, struct.pack("<Q", QUEUE))
        write = finished + len(unfinished)
        self.put(QUEUE, struct.pack("<8xQQI28xQ", RING, DOORBELL, RING_PACKETS, write))
        self.put(QUEUE + 128, struct.pack("<QI", finished, 128))
        for index, packet in enumerate([dispatch(FILL, kind=1)] * finished + unfinished):
            self.put(RING + index % RING_PACKETS * 64, packet)
        if copy_bytes:
            commands = struct.pack("<II20x", 1, copy_bytes - 1) + struct.pack("<IQ20x", 10, COPY_SIGNAL + 8)
            self.put(DMA_RING, commands)
            self.put(DMA, struct.pack("<3Q", 2, len(commands), 0))
            self.put(OWNER - 64, struct.pack("<Q60x2Q", DMA_RING, DMA + 8, DMA + 16))

    def put(self, address, data):
        start, offset = address - address % 2**24, address % 2**24
        self.contents[start][offset : offset + len(data)] = data
        self.written.append(range(address, address + len(data)))

    def read(self, address, size):
        self.bytes_read += size
        start, offset = address - address % 2**24, address % 2**24
        return bytes(self.contents[start][offset : offset + size]).ljust(size, b"\0")

    def read_file(self, path, offset, size):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path][offset : offset + size]
