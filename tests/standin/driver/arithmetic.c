// The arithmetic of PTX that is more than one expression in C.
#include "device.h"

// A 16-bit float is a sign, then 15 - fraction_bits of exponent, then the fraction.
enum { F16_FRACTION_BITS = 10, BF16_FRACTION_BITS = 7, SIGN = 0x8000, NAN_BITS = 0x7fff };

static int lowest_exponent(int fraction_bits) { return 2 - (1 << (14 - fraction_bits)); }
static int infinity_bits(int fraction_bits) { return NAN_BITS >> fraction_bits << fraction_bits; }

static f64 widen(u16 bits, int fraction_bits) {
    int magnitude = bits & ~SIGN, infinity = infinity_bits(fraction_bits);
    f64 sign = bits & SIGN ? -1 : 1;
    if (magnitude >= infinity) return copysign(magnitude == infinity ? INFINITY : NAN, sign);
    int binade = magnitude >> fraction_bits ? (magnitude >> fraction_bits) - 1 : 0;
    int steps = magnitude - (binade << fraction_bits);
    return ldexp(sign * steps, binade + lowest_exponent(fraction_bits) - fraction_bits);
}

// Rounds once, in the current rounding mode.
static u16 narrow(f64 value, int fraction_bits) {
    if (isnan(value)) return NAN_BITS;
    int sign = signbit(value) ? SIGN : 0, infinity = infinity_bits(fraction_bits);
    if (isinf(value)) return sign | infinity;
    int lowest = lowest_exponent(fraction_bits);
    int exponent = ilogb(value) > lowest ? ilogb(value) : lowest;
    int steps = fabs(rint(ldexp(value, fraction_bits - exponent)));
    int magnitude = ((exponent - lowest) << fraction_bits) + steps;
    if (magnitude < infinity) return sign | magnitude;
    int mode = fegetround();
    int overflows = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
    return sign | (overflows ? infinity : infinity - 1);
}

f64 as_f16(u16 bits) { return widen(bits, F16_FRACTION_BITS); }
f64 as_bf16(u16 bits) { return widen(bits, BF16_FRACTION_BITS); }
u16 bits_f16(f64 value) { return narrow(value, F16_FRACTION_BITS); }
u16 bits_bf16(f64 value) { return narrow(value, BF16_FRACTION_BITS); }

// As fmin and fmax, but -0 is less than +0.
f64 standin_min(f64 a, f64 b) { return a == b ? (signbit(a) ? a : b) : isnan(a) || b < a ? b : a; }
f64 standin_max(f64 a, f64 b) { return a == b ? (signbit(a) ? b : a) : isnan(a) || b > a ? b : a; }

// A value out of range gives the nearest integer that there is.
u64 standin_to_integer(f64 whole, int width, int is_signed, u64 if_nan) {
    u128 end = (u128)1 << (width - is_signed);
    s128 lowest = is_signed ? -end : 0;
    if (isnan(whole)) return if_nan;
    if (whole <= lowest) return lowest;
    return whole >= end ? end - 1 : (u128)(s128)whole;
}

u64 standin_reverse_bits(u64 a, int width) {
    u64 result = 0;
    for (int i = 0; i < width; i++) result = result << 1 | (a >> i & 1);
    return result;
}

u64 standin_extract_bits(u64 a, u8 start, u8 count, int width, int is_signed) {
    int top = start + count < width ? start + count - 1 : width - 1;
    u64 sign = is_signed && count && (a >> top & 1), result = 0;
    for (int i = 0; i < width; i++) {
        result |= (i < count && start + i < width ? a >> (start + i) & 1 : sign) << i;
    }
    return result;
}

u64 standin_insert_bits(u64 field, u64 into, u8 start, u8 count) {
    if (start >= 64) return into;
    u64 mask = (count < 64 ? (1ull << count) - 1 : ~0ull) << start;
    return (into & ~mask) | (field << start & mask);
}

// Each selector is four bits: which of the eight bytes, and whether to take only its sign.
u32 standin_permute_bytes(u32 a, u32 b, u32 selectors) {
    u64 bytes = (u64)b << 32 | a;
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = bytes >> (selectors & 7) * 8;
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << i * 8;
    }
    return result;
}
