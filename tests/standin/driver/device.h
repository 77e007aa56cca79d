// What a translated kernel sees of the stand-in GPU. The driver implements it.
#pragma once

#include <fenv.h>
#include <math.h>
#include <stdint.h>

// PTX's types. A register holds bits: as_f32 and bits_f32 convert to and from a number.
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

// The top byte of an address says what it points into, so the host cannot follow a device pointer
// and a kernel cannot follow a host pointer.
#define SPACE_MASK (0xffull << 56)
#define GLOBAL (1ull << 56)  // an allocation's number and an offset: see memory.c
#define SHARED (2ull << 56)  // an offset into the block's shared memory
#define DIRECT (3ull << 56)  // the host address of a local, a parameter or a module's variable

enum { WARP_SIZE = 32 };
typedef enum { READ, WRITE, ATOMIC } Access;

typedef struct {
    u32 tid[3], ntid[3], ctaid[3], nctaid[3];
    u32 index;  // within its block
} Thread;

// Each module ends with a table of these, `standin_kernels`, closed by an entry without a name.
typedef struct {
    const char *name;
    void (*bind)(void **arguments);  // copies the arguments, once a launch
    void (*run)(void);               // runs the current thread
    u32 static_shared_bytes;
    u32 waits;           // whether a thread may wait for another
    u32 argument_bytes;  // of its only argument; 0 if it has not just one
} Kernel;

extern Thread *standin_thread;
extern const Kernel *standin_kernel;

// The host address of `size` bytes. Ends the launch unless the current thread may touch them.
void *standin_access(u64 address, u32 size, Access access);
__attribute__((noreturn)) void standin_trap(void);

// Operations of many threads. A mask names the lanes of the warp that take part.
void standin_sync_block(void);
void standin_sync_warp(u32 mask);
typedef enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX } Shuffle;
u32 standin_shuffle(Shuffle mode, u32 value, u32 lane, u32 limits, u32 mask, u8 *in_range);
u32 standin_ballot(u32 vote, u32 mask);
void standin_mma(const u32 a[4], const u32 b[2], u32 accumulator[4], int is_bfloat16);
void standin_load_matrices(u64 row_address, u32 count, int is_transposed, u32 registers[4]);

// Asynchronous copies to shared memory, which a thread commits in groups and then waits for.
void standin_copy_async(u64 to, u64 from, u32 size, u32 source_size);
void standin_commit_copies(void);
void standin_wait_copies(u32 groups_left);

// Arithmetic that C lacks.
f64 as_f16(u16 bits), as_bf16(u16 bits);
u16 bits_f16(f64 value), bits_bf16(f64 value);
f64 standin_min(f64 a, f64 b), standin_max(f64 a, f64 b);
u64 standin_to_integer(f64 whole, int width, int is_signed, u64 if_nan);
u64 standin_reverse_bits(u64 a, int width);
u64 standin_extract_bits(u64 a, u8 start, u8 count, int width, int is_signed);
u64 standin_insert_bits(u64 field, u64 into, u8 start, u8 count);
u32 standin_permute_bytes(u32 a, u32 b, u32 selectors);

#define REINTERPRET(From, To, value) \
    ((union {                        \
         From from;                  \
         To to;                      \
     }){value}                       \
         .to)
#define as_f32(bits) REINTERPRET(u32, f32, bits)
#define as_f64(bits) REINTERPRET(u64, f64, bits)
#define bits_f32(value) REINTERPRET(f32, u32, value)
#define bits_f64(value) REINTERPRET(f64, u64, value)

static inline f32 flush_subnormal(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
