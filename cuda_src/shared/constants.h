// Constants that the C and the CUDA kernels share.
#pragma once

#define LN_2 0.693147180559945309417

// The "tanh" form of GELU is x sigmoid(GELU_SCALE (x + GELU_CUBIC x^3)).
#define GELU_SCALE 1.5957691216057308  // 2 sqrt(2 / pi)
#define GELU_CUBIC 0.044715

// Binary cross entropy clamps its logarithms here, so that the loss stays finite.
#define LOWEST_LOG (-100)
