/* What a stand-in counts, and the faults that it is told to show. Every process maps the one file that
   STANDIN_STATE names. state.py has the same fields in the same order, and says what they mean. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

struct state {
    _Atomic uint64_t copies_to_device, bytes_to_device, copies_from_device, bytes_from_device;
    _Atomic uint64_t launches, host_arguments, allocations, frees, contexts, modules_destroyed, kernels_destroyed;
    _Atomic uint64_t max_allocation, capacity, reported_memory;
    _Atomic uint64_t losses, lose_at_launch, broken, silent_loss, bfloat16_as_half;
};
extern struct state *state;

enum memory { UNKNOWN_MEMORY, HOST_MEMORY, DEVICE_MEMORY };

/* Whether this process may allocate that much more device memory. */
bool has_room(size_t size);
void remember(const void *start, size_t size, enum memory kind);
void forget(const void *start);
enum memory memory_at(const void *address);

void count_context(void);
void count_copy(bool to_device, bool from_device, size_t size);
void count_launch(void);

/* A loss lasts for the processes that had a context then. */
bool lost(void);

#pragma GCC visibility pop
