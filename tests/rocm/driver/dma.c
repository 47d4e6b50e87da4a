// A queue of the SDMA engine. Its packets are 32-bit words, laid out as in the runtime's sdma_registers.h.
#include "driver.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOP = 0, COPY = 1, FENCE = 5, TRAP = 6, POLL = 8, ATOMIC = 10, FILL = 11, TIMESTAMP = 13, FLUSH = 17 };
enum { LINEAR = 0, RECTANGLE = 4 };
enum { NOT_YET = 0 };

static uint64_t bits(uint32_t word, int first, int count) { return word >> first & ((1ULL << count) - 1); }
static uint64_t wide(const uint32_t *words) { return words[0] | (uint64_t)words[1] << 32; }
static void *address(const uint32_t *words) { return (void *)wide(words); }

// One side of a rectangle is five words: an address, an x offset, a pitch and a slice pitch, all in elements.
static uint8_t *row_of(const uint32_t *side, uint64_t element, uint64_t slice, uint64_t row) {
    uint64_t pitch = bits(side[3], 13, 19) + 1, slice_pitch = bits(side[4], 0, 28) + 1;
    return (uint8_t *)address(side) + (slice * slice_pitch + row * pitch + bits(side[2], 0, 14)) * element;
}

// These return the length of their packet in words. `transferred` counts the packets of one transfer together.

static int copy_linear(const uint32_t *words, uint64_t *transferred) {
    uint64_t bytes = bits(words[1], 0, 30) + 1;
    if (transfer_fails(*transferred += bytes)) return -1;
    memmove(address(words + 5), address(words + 3), bytes);
    return 7;
}

static int copy_rectangle(const uint32_t *words, uint64_t *transferred) {
    uint64_t element = 1 << bits(words[0], 29, 3), width = (bits(words[11], 0, 14) + 1) * element;
    uint64_t rows = bits(words[11], 16, 14) + 1, slices = bits(words[12], 0, 11) + 1;
    if (transfer_fails(*transferred += slices * rows * width)) return -1;
    for (uint64_t slice = 0; slice < slices; slice++)
        for (uint64_t row = 0; row < rows; row++)
            memmove(row_of(words + 6, element, slice, row), row_of(words + 1, element, slice, row), width);
    return 13;
}

static int execute(const uint32_t *words, uint64_t *transferred) {
    uint64_t operation = bits(words[0], 0, 8), variant = bits(words[0], 8, 8);
    if (operation == COPY && variant == LINEAR) return copy_linear(words, transferred);
    if (operation == COPY && variant == RECTANGLE) return copy_rectangle(words, transferred);
    volatile uint32_t *target = address(words + 1);
    switch (operation) {
    case NOP: return 1 + bits(words[0], 16, 14);
    case FLUSH: return 5;
    case POLL: return bits(words[0], 31, 1) && (*target & words[4]) != words[3] ? NOT_YET : 6;
    case TRAP: set_event(words[1], true); return 2;
    case TIMESTAMP: *(volatile uint64_t *)target = nanoseconds(); return 3;
    case FILL:
        for (uint64_t n = 0; n <= bits(words[4], 0, 30) / 4; n++) target[n] = words[3];
        return 5;
    // A transfer ends by signalling, in one of these two ways.
    case FENCE: *transferred = 0; *target = words[3]; return 4;
    case ATOMIC: *transferred = 0; *(_Atomic uint64_t *)target += wide(words + 3); return 8;
    }
    fprintf(stderr, "the simulated driver does not know SDMA packet %#x\n", words[0]);
    abort();
}

void *run_dma_queue(void *argument) {
    struct queue *queue = argument;
    uint64_t transferred = 0;
    while (!queue->destroyed) {
        uint64_t position = *queue->read_position;
        const uint32_t *words = (void *)(queue->ring + position % queue->ring_bytes);
        int length = position < *queue->write_position ? execute(words, &transferred) : NOT_YET;
        if (length < 0) break;  // the engine is stuck for good
        if (length == NOT_YET) nap();
        else *queue->read_position = position + length * sizeof *words;
    }
    return NULL;
}
