/* A libze_loader.so.1 for Intel's GPU driver in its trace-capture mode, where it checks, compiles and encodes every
   call and nothing executes the result. Each function here calls the real one, then has engine.h do the work.
   All other functions come from the real loader, which this library links. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "state.h"

#define REAL(name)                                                            \
    ({                                                                        \
        static __typeof__(&name) real;                                        \
        if (!real) real = dlsym(dlopen("libze_real.so.1", RTLD_LAZY), #name); \
        real;                                                                 \
    })
#define TRY(call)                     \
    do {                              \
        ze_result_t failure = (call); \
        if (failure) return failure;  \
    } while (0)

/* The arguments that end every zeCommandListAppend... call. */
#define EVENTS ze_event_handle_t signal, uint32_t n_waits, ze_event_handle_t *waits
#define PASS_EVENTS signal, n_waits, waits

/* --- Loss and waiting --- */

static ze_result_t accepting(void) {
    return lost() && !state->silent_loss ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_SUCCESS;
}

static ze_result_t synchronize(const void *handle, uint64_t nanoseconds) {
    bool done = ended(handle, nanoseconds);
    return lost() ? ZE_RESULT_ERROR_DEVICE_LOST : done ? ZE_RESULT_SUCCESS : ZE_RESULT_NOT_READY;
}

static ze_result_t query(const void *handle) {
    return lost() && state->silent_loss ? ZE_RESULT_NOT_READY : synchronize(handle, 0);
}

ze_result_t zeEventQueryStatus(ze_event_handle_t event) { return query(event); }
ze_result_t zeFenceQueryStatus(ze_fence_handle_t fence) { return query(fence); }
ze_result_t zeEventHostSynchronize(ze_event_handle_t event, uint64_t time) { return synchronize(event, time); }
ze_result_t zeFenceHostSynchronize(ze_fence_handle_t fence, uint64_t time) { return synchronize(fence, time); }
ze_result_t zeCommandQueueSynchronize(ze_command_queue_handle_t queue, uint64_t time) {
    return synchronize(queue, time);
}
ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t list, uint64_t time) {
    return synchronize(list, time);
}

/* A list that is not immediate has begun already: its commands ran as they were appended. */
ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t queue, uint32_t n,
                                              ze_command_list_handle_t *lists, ze_fence_handle_t fence) {
    TRY(accepting());
    TRY(REAL(zeCommandQueueExecuteCommandLists)(queue, n, lists, fence));
    mark(queue, lists[n - 1]);
    if (fence) mark(fence, lists[n - 1]);
    return ZE_RESULT_SUCCESS;
}

/* --- The device and its memory --- */

ze_result_t zeDeviceGetComputeProperties(ze_device_handle_t device, ze_device_compute_properties_t *properties) {
    return state->broken ? ZE_RESULT_ERROR_DEVICE_LOST : REAL(zeDeviceGetComputeProperties)(device, properties);
}

ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *n, ze_device_handle_t *tiles) {
    return state->broken ? ZE_RESULT_ERROR_DEVICE_LOST : REAL(zeDeviceGetSubDevices)(device, n, tiles);
}

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *about, ze_context_handle_t *context) {
    count_context();
    return REAL(zeContextCreate)(driver, about, context);
}

ze_context_handle_t zeDriverGetDefaultContext(ze_driver_handle_t driver) {
    count_context();
    return REAL(zeDriverGetDefaultContext)(driver);
}

/* The driver cannot do this in its trace-capture mode. */
ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t device, void *start,
                                        size_t size) {
    return ZE_RESULT_SUCCESS;
}

/* The driver's limits decide, but the memory is the host's, whose addresses the CPU can use. */
ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *about, size_t size,
                             size_t alignment, ze_device_handle_t device, void **start) {
    TRY(accepting());
    if (!has_room(size)) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    TRY(REAL(zeMemAllocDevice)(context, about, size, alignment, device, start));
    TRY(REAL(zeMemFree)(context, *start));
    const ze_host_mem_alloc_desc_t on_host = {ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, about->pNext};
    TRY(REAL(zeMemAllocHost)(context, &on_host, size, alignment, start));
    remember(*start, size, DEVICE_MEMORY);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *about, size_t size,
                           size_t alignment, void **start) {
    TRY(REAL(zeMemAllocHost)(context, about, size, alignment, start));
    remember(*start, size, HOST_MEMORY);
    return ZE_RESULT_SUCCESS;
}

/* As on an LTS driver, neither waits for the work that uses the memory. */
ze_result_t zeMemFree(ze_context_handle_t context, void *start) {
    forget(start);
    return REAL(zeMemFree)(context, start);
}

ze_result_t zeMemFreeExt(ze_context_handle_t context, const ze_memory_free_ext_desc_t *about, void *start) {
    return zeMemFree(context, start);
}

/* --- Transfers and barriers --- */

struct transfer {
    char *to;
    const char *from;
    size_t size, width;
    char pattern[];
};

static void run_copy(void *data) {
    const struct transfer *copy = data;
    memmove(copy->to, copy->from, copy->size);
}

static void run_fill(void *data) {
    const struct transfer *fill = data;
    if (fill->width == 1) memset(fill->to, fill->pattern[0], fill->size);
    else
        for (size_t at = 0; at < fill->size; at += fill->width) memcpy(fill->to + at, fill->pattern, fill->width);
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *to, const void *from, size_t size,
                                          EVENTS) {
    TRY(accepting());
    TRY(REAL(zeCommandListAppendMemoryCopy)(list, to, from, size, PASS_EVENTS));
    count_copy(memory_at(to) == DEVICE_MEMORY, memory_at(from) == DEVICE_MEMORY, size);
    struct transfer *copy = malloc(sizeof *copy);
    *copy = (struct transfer){to, from, size};
    append(list, run_copy, copy, PASS_EVENTS);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *to, const void *pattern, size_t width,
                                          size_t size, EVENTS) {
    TRY(accepting());
    TRY(REAL(zeCommandListAppendMemoryFill)(list, to, pattern, width, size, PASS_EVENTS));
    struct transfer *fill = malloc(sizeof *fill + width);
    *fill = (struct transfer){to, NULL, size, width};
    memcpy(fill->pattern, pattern, width);
    append(list, run_fill, fill, PASS_EVENTS);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, EVENTS) {
    TRY(REAL(zeCommandListAppendBarrier)(list, PASS_EVENTS));
    append(list, NULL, NULL, PASS_EVENTS);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendWaitOnEvents(ze_command_list_handle_t list, uint32_t n_waits, ze_event_handle_t *waits) {
    TRY(REAL(zeCommandListAppendWaitOnEvents)(list, n_waits, waits));
    append(list, NULL, NULL, NULL, n_waits, waits);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendSignalEvent(ze_command_list_handle_t list, ze_event_handle_t signal) {
    TRY(REAL(zeCommandListAppendSignalEvent)(list, signal));
    append(list, NULL, NULL, signal, 0, NULL);
    return ZE_RESULT_SUCCESS;
}

/* --- Timestamps, which count the ticks of the device's timer --- */

static _Atomic uint64_t tick = 1; /* In nanoseconds. The runtime reads the timer before it reads any event's time. */

ze_result_t zeDeviceGetGlobalTimestamps(ze_device_handle_t device, uint64_t *on_host, uint64_t *on_device) {
    ze_device_properties_t properties = {ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
    TRY(zeDeviceGetProperties(device, &properties));
    tick = properties.timerResolution ? properties.timerResolution : 1;
    *on_host = nanoseconds_now();
    *on_device = *on_host / tick;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventQueryKernelTimestamp(ze_event_handle_t event, ze_kernel_timestamp_result_t *result) {
    TRY(query(event));
    uint64_t began, ended;
    times_of(event, &began, &ended);
    result->global = result->context = (ze_kernel_timestamp_data_t){began / tick, ended / tick};
    return ZE_RESULT_SUCCESS;
}

static void run_timestamp(void *data) { **(uint64_t **)data = nanoseconds_now() / tick; }

ze_result_t zeCommandListAppendWriteGlobalTimestamp(ze_command_list_handle_t list, uint64_t *to, EVENTS) {
    TRY(REAL(zeCommandListAppendWriteGlobalTimestamp)(list, to, PASS_EVENTS));
    append(list, run_timestamp, memcpy(malloc(sizeof to), &to, sizeof to), PASS_EVENTS);
    return ZE_RESULT_SUCCESS;
}

/* --- Kernels --- */

ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device, const ze_module_desc_t *about,
                           ze_module_handle_t *module, ze_module_build_log_handle_t *log) {
    TRY(REAL(zeModuleCreate)(context, device, about, module, log));
    if (about->format != ZE_MODULE_FORMAT_IL_SPIRV) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    return build_module(*module, (const uint32_t *)about->pInputModule, about->inputSize) ? ZE_RESULT_SUCCESS
                                                                                          : ZE_RESULT_ERROR_UNKNOWN;
}

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *about, ze_kernel_handle_t *kernel) {
    TRY(REAL(zeKernelCreate)(module, about, kernel));
    return create_kernel(*kernel, module, about->pKernelName) ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNKNOWN;
}

ze_result_t zeModuleDestroy(ze_module_handle_t module) {
    state->modules_destroyed++;
    return REAL(zeModuleDestroy)(module);
}

ze_result_t zeKernelDestroy(ze_kernel_handle_t kernel) {
    state->kernels_destroyed++;
    return REAL(zeKernelDestroy)(kernel);
}

ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t kernel, uint32_t index, size_t size, const void *value) {
    TRY(REAL(zeKernelSetArgumentValue)(kernel, index, size, value));
    set_argument(kernel, index, size, value);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    TRY(REAL(zeKernelSetGroupSize)(kernel, x, y, z));
    set_group(kernel, x, y, z);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelSetGlobalOffsetExp(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    TRY(REAL(zeKernelSetGlobalOffsetExp)(kernel, x, y, z));
    set_offset(kernel, x, y, z);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                            const ze_group_count_t *groups, EVENTS) {
    TRY(accepting());
    TRY(REAL(zeCommandListAppendLaunchKernel)(list, kernel, groups, PASS_EVENTS));
    count_launch();
    append(list, run_launch, capture_launch(kernel, *groups), PASS_EVENTS);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendLaunchKernelWithArguments(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                                         const ze_group_count_t groups, const ze_group_size_t group,
                                                         void **values, const void *next, EVENTS) {
    TRY(accepting());
    TRY(REAL(zeCommandListAppendLaunchKernelWithArguments)(list, kernel, groups, group, values, next, PASS_EVENTS));
    count_launch();
    set_group(kernel, group.groupSizeX, group.groupSizeY, group.groupSizeZ);
    set_arguments(kernel, values);
    append(list, run_launch, capture_launch(kernel, groups), PASS_EVENTS);
    return ZE_RESULT_SUCCESS;
}
