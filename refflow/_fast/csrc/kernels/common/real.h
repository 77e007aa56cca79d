// The floating-point type that a file is being compiled for.
//
// It is float32, unless REAL_IS_FLOAT64 is defined. units.py compiles the files in its list
// BOTH_PRECISIONS once each way, so that one source serves both types.
#pragma once

#include "runtime/runtime.h"

#ifdef REAL_IS_FLOAT64
typedef double Real;
typedef int64_t LaneInt;  // An integer as wide as a `Real`.
#define REAL_BYTES 8
#define REAL_NAME float64
#define REAL_DTYPE FLOAT64
#define REAL_MAX __DBL_MAX__
#else
typedef float Real;
typedef int32_t LaneInt;
#define REAL_BYTES 4
#define REAL_NAME float32
#define REAL_DTYPE FLOAT32
#define REAL_MAX __FLT_MAX__
#endif

// The suffix of a function of which each instruction set and each precision links its own copy.
#define VARIANT JOIN(ISA, REAL_NAME)

// Exports an entry point as "NAME_float32" or "NAME_float64", for `by_precision` in staging.c.
#define EXPORT_REAL(symbol) EXPORT_AS(STRING(JOIN(symbol, REAL_NAME)), "", symbol)
