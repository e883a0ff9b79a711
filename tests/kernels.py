"""OpenCL C for the tests and benchmarks. Each source holds one kernel."""

# (float32 a, float32 buffer x, float32 buffer y): y = a * x + y.
SAXPY = """
kernel void saxpy(float a, global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] = a * x[i] + y[i];
}
"""

# (float32 buffer x, float32 buffer sums, local memory of 4 bytes for each work-item): one sum for each
# work-group, whose size must be a power of two.
REDUCE = """
kernel void reduce(global const float *x, global float *sums, local float *scratch) {
    size_t i = get_local_id(0);
    scratch[i] = x[get_global_id(0)];
    for (size_t step = get_local_size(0) / 2; step > 0; step /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (i < step) scratch[i] += scratch[i + step];
    }
    if (i == 0) sums[get_group_id(0)] = scratch[0];
}
"""

# (int32 buffer x, int32 buffer total): adds every element of x to total[0].
ATOMIC_ADD = """
kernel void atomic_add_all(global const int *x, global int *total) {
    atomic_add(total, x[get_global_id(0)]);
}
"""

# (float32 buffer x, float32 buffer y): y = exp(x).
EXP = """
kernel void exp_all(global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] = exp(x[i]);
}
"""

# (float32 buffers a [m, k], b [k, n] and c [m, n], int32 k): c = a @ b. The global range is (n, m) and the
# local one (TILE, TILE). TILE is 8 unless -DTILE says otherwise, and must divide m, n and k.
MATMUL = """
#ifndef TILE
#define TILE 8
#endif
__attribute__((reqd_work_group_size(TILE, TILE, 1)))
kernel void matmul(global const float *a, global const float *b, global float *c, int k) {
    local float left[TILE][TILE], right[TILE][TILE];
    size_t column = get_global_id(0), row = get_global_id(1), n = get_global_size(0);
    size_t x = get_local_id(0), y = get_local_id(1);
    float sum = 0;
    for (int start = 0; start < k; start += TILE) {
        left[y][x] = a[row * k + start + x];
        right[y][x] = b[(start + y) * n + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < TILE; i++) sum += left[y][i] * right[i][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[row * n + column] = sum;
}
"""

# (int32 buffer out, shaped as the global range reversed): out[z, y, x] = x + 100 * y + 10000 * z.
IDS = """
kernel void ids(global int *out) {
    size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    out[(z * get_global_size(1) + y) * get_global_size(0) + x] = x + 100 * y + 10000 * z;
}
"""

# (uint64 count, int32 buffer out, int32 value): each work-item takes `count` steps, of a few nanoseconds
# each on a CPU, then writes `value` to its element.
SPIN = """
kernel void spin(ulong count, global int *out, int value) {
    for (volatile ulong step = 0; step < count; step++) {}
    out[get_global_id(0)] = value;
}
"""

# (any buffer, uint64 buffer out): out[0] is the first buffer's address on the device.
ADDRESS_OF = """
kernel void address_of(global uchar *buffer, global ulong *out) {
    out[0] = (ulong)buffer;
}
"""

# (uint64 count, uint64 address, uint64 size), on one work-item: spins as SPIN does, then sets `size` bytes
# at `address` to 0xAB. Neither the driver nor cotile can tell which buffer that is.
LATE_WRITE = """
kernel void late_write(ulong count, ulong address, ulong size) {
    for (volatile ulong step = 0; step < count; step++) {}
    volatile global uchar *target = (volatile global uchar *)address;
    for (ulong i = 0; i < size; i++) target[i] = 0xAB;
}
"""

# (int32 buffer out): writes so far past its end that no mapping can be there.
CRASH = """
kernel void crash(global int *out) {
    out[(1UL << 58) + get_global_id(0)] = 1;
}
"""

# (float32 buffer x, float32 buffer y): y = x + 1.
STEP = """
kernel void step_all(global const float *x, global float *y) {
    y[get_global_id(0)] = x[get_global_id(0)] + 1;
}
"""

# (uint64 gate, uint64 address, uint64 size), on one work-item. `gate` is the address of three int32: the
# kernel sets the second, runs until the host sets the first (or for about a minute), does what LATE_WRITE
# does, and sets the third.
GATED_WRITE = """
kernel void gated_write(ulong gate, ulong address, ulong size) {
    volatile global int *flags = (volatile global int *)gate;
    flags[1] = 1;
    for (ulong step = 0; !flags[0] && step < 1UL << 37; step++) {}
    for (ulong i = 0; i < size; i++) ((volatile global uchar *)address)[i] = 0xAB;
    flags[2] = 1;
}
"""

# (int32 buffer a): declares more local memory than any device has, so the driver refuses to launch it.
GREEDY = """
kernel void greedy(global int *a) {
    volatile local int b[1 << 22];
    a[0] = b[a[0]];
}
"""
