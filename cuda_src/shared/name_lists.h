// Macros for parenthesised lists of names, such as `(grad, x)`. They let each formula name its own
// operands, although the loop around it always declares the same number of variables.
#pragma once

#define UNWRAP(...) __VA_ARGS__

// Calls a macro after its arguments have been expanded, so that one of them can become several.
#define APPLY(macro, ...) macro(__VA_ARGS__)

// The length of a list of one to four names.
#define COUNT_NAMES(...) FIFTH_NAME(__VA_ARGS__, 4, 3, 2, 1, 0)
#define FIFTH_NAME(a, b, c, d, e, ...) e

// A list filled up to a fixed length with unused names that start with `prefix`.
#define THREE_NAMES(prefix, names) APPLY(FIRST_THREE, UNWRAP names, prefix##1, prefix##2, 0)
#define FOUR_NAMES(prefix, names) \
    APPLY(FIRST_FOUR, UNWRAP names, prefix##1, prefix##2, prefix##3, 0)
#define FIRST_THREE(a, b, c, ...) a, b, c
#define FIRST_FOUR(a, b, c, d, ...) a, b, c, d
