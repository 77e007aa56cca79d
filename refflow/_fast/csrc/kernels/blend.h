// Sums over windows, one dim at a time. blend.c has the scheme.
#pragma once

#include "window.h"

// Each instruction set links its own copy.
#define blend_windows JOIN(blend_windows, ISA)

// Tensors: the sums and the image, or if it is `transposed` their gradients the other way round.
// The first attribute is the window.
Status blend_windows(const Arguments *arguments, bool transposed);
