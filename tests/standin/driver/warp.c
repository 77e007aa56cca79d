// Operations in which the lanes of a warp exchange values. Each lane posts its part, all meet, each
// reads what it needs, and all meet again before anybody can post the next.
#include "driver.h"

enum { ALL_LANES = ~0u };

static struct Post {
    u32 value;
    const u32 *a, *b;
    const u16 *row;
} posts[MAX_THREADS];

static u32 own_lane(void) { return standin_thread->index % WARP_SIZE; }
static struct Post *warp_posts(void) { return posts + standin_thread->index - own_lane(); }

void standin_sync_warp(u32 mask) {
    u32 present = standin_meet(mask);
    if (own_lane() == (u32)__builtin_ctz(present)) standin_order_lanes(present);  // resumes first
}

// `limits` holds the last lane of a segment, and above it the bits that number the segments.
u32 standin_shuffle(Shuffle mode, u32 value, u32 lane, u32 limits, u32 mask, u8 *in_range) {
    int own = own_lane(), other = lane % WARP_SIZE, segment = limits >> 8 & 31;
    int limit = (own & segment) | (limits & 31 & ~segment);
    int source = mode == SHUFFLE_UP     ? own - other
                 : mode == SHUFFLE_DOWN ? own + other
                 : mode == SHUFFLE_BFLY ? own ^ other
                                        : (own & segment) | (other & ~segment);
    *in_range = mode == SHUFFLE_UP ? source >= limit : source <= limit;
    if (!*in_range) source = own;

    struct Post *lanes = warp_posts();
    lanes[own].value = value;
    u32 present = standin_meet(mask);
    value = present >> source & 1 ? lanes[source].value : ~0u;  // undefined, so it reads as NaN
    standin_meet(mask);
    return value;
}

u32 standin_ballot(u32 vote, u32 mask) {
    struct Post *lanes = warp_posts();
    lanes[own_lane()].value = vote;
    u32 present = standin_meet(mask), ballot = 0;
    for (u32 lane = 0; lane < WARP_SIZE; lane++) ballot |= (lanes[lane].value & 1) << lane;
    standin_meet(mask);
    return ballot & present;
}

// accumulator += A B for 16-bit A (16 x 16) and B (16 x 8). Lanes 4g to 4g + 3 hold rows g and
// g + 8 of A and of the accumulator, and column g of B; a register holds two neighbours in k.
void standin_mma(const u32 a[4], const u32 b[2], u32 accumulator[4], int is_bfloat16) {
    struct Post *lanes = warp_posts();
    u32 own = own_lane();
    lanes[own].a = a;
    lanes[own].b = b;
    if (standin_meet(ALL_LANES) != ALL_LANES) {
        standin_fault(ERROR_LAUNCH_FAILED, "mma needs a whole warp", own);
    }
    for (u32 i = 0; i < 4; i++) {
        u32 group = own / 4, column = own % 4 * 2 + i % 2;
        f32 sum = as_f32(accumulator[i]);
        for (u32 k = 0; k < 16; k++) {
            u32 from_a = lanes[group * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2];
            u32 from_b = lanes[column * 4 + k % 8 / 2].b[k / 8];
            u32 x = from_a >> k % 2 * 16, y = from_b >> k % 2 * 16;
            sum += is_bfloat16 ? as_f32(x << 16) * as_f32(y << 16) : as_f16(x) * as_f16(y);
        }
        accumulator[i] = bits_f32(sum);
    }
    standin_meet(ALL_LANES);
}

// ldmatrix: lanes 8m to 8m + 7 give the addresses of the rows of the 8 x 8 matrix m. Lane 4g + t
// gets elements 2t and 2t + 1 of its row g, or if it is transposed of its column g.
void standin_load_matrices(u64 row_address, u32 count, int is_transposed, u32 registers[4]) {
    struct Post *lanes = warp_posts();
    u32 own = own_lane();
    if (own < 8 * count) lanes[own].row = standin_access(row_address, 16, READ);
    if (standin_meet(ALL_LANES) != ALL_LANES) {
        standin_fault(ERROR_LAUNCH_FAILED, "ldmatrix needs a whole warp", own);
    }
    for (u32 m = 0; m < count; m++) {
        registers[m] = 0;
        for (u32 i = 0; i < 2; i++) {
            u32 line = own / 4, along = own % 4 * 2 + i;
            const u16 *row = lanes[8 * m + (is_transposed ? along : line)].row;
            registers[m] |= (u32)row[is_transposed ? line : along] << 16 * i;
        }
    }
    standin_meet(ALL_LANES);
}
