// What each optimizer does to one number: refflow/ops/optimizer_steps.py, in the type T.
//
// RULE(name, buffers, constants, update). `constants` are worked out once from the step's own
// numbers `n`, in float64. `update` changes the parameter `p` and its buffers `a`, `b` and `c`,
// given the slope `g`. A buffer that is switched off holds anything, and `has_a` and its like say
// which are on.

RULE(sgd, 1, (lr = n[0], momentum = n[1], share = 1 - n[2]), {
    a = momentum * a + share * g;
    T ahead = nesterov ? g + momentum * a : a;
    p -= lr * (has_a ? ahead : g);
})

RULE(adam, 3, (MOMENTS, rate = n[0] / n[4], scale = 1 / sqrt(n[5])), {
    TRACK_MOMENTS;
    c = MAXIMUM(c, b);
    p -= rate * a / (sqrt(has_c ? c : b) * scale + eps);
})

RULE(adamax, 2, (beta1 = n[1], rest1 = 1 - n[1], beta2 = n[2], eps = n[3], rate = n[0] / n[4]), {
    a = beta1 * a + rest1 * g;
    b = MAXIMUM(beta2 * b, fabs(g) + eps);
    p -= rate * a / b;
})

RULE(nadam, 2, (MOMENTS, of_slope = n[0] * n[4], of_mean = n[0] * n[5], scale = 1 / sqrt(n[6])), {
    TRACK_MOMENTS;
    p -= (of_slope * g + of_mean * a) / (sqrt(b) * scale + eps);
})

RULE(radam, 2, (MOMENTS, rate = n[0] / n[4], rectifier = n[5]), {
    TRACK_MOMENTS;
    T adapted = rectifier / (sqrt(b) + eps);
    p -= rate * a * (rectifier != 0 ? adapted : 1);
})

RULE(adagrad, 1, (lr = n[0], eps = n[1]), {
    a += g * g;
    p -= lr * g / (sqrt(a) + eps);
})

RULE(adadelta, 2, (lr = n[0], rho = n[1], rest = 1 - n[1], eps = n[2]), {
    a = rho * a + rest * g * g;
    T delta = g * sqrt(b + eps) / sqrt(a + eps);
    b = rho * b + rest * delta * delta;
    p -= lr * delta;
})

RULE(rmsprop, 3, (lr = n[0], alpha = n[1], rest = 1 - n[1], eps = n[2], momentum = n[3]), {
    a = alpha * a + rest * g * g;
    c = alpha * c + rest * g;
    T move = g / (sqrt(has_c ? a - c * c : a) + eps);
    b = momentum * b + move;
    p -= lr * (has_b ? b : move);
})

// The product of two tiny slopes would underflow, so their signs are multiplied.
RULE(rprop, 2, (slower = n[0], faster = n[1], smallest = n[2], largest = n[3]), {
    T agreement = SIGN(g) * a;
    b *= agreement > 0 ? faster : agreement < 0 ? slower : 1;
    b = b < smallest ? smallest : b;
    b = b > largest ? largest : b;
    a = agreement < 0 ? 0 : g;
    p -= SIGN(a) * b;
})

RULE(asgd, 1, (eta = n[0], lambd = n[1], mu = n[2]), {
    p -= eta * (lambd * p + g);
    a = mu == 1 ? p : a + mu * (p - a);
})
