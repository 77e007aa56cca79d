// How each optimizer updates one element, for the C and the CUDA kernels. The reference that they
// are tested against is refflow/ops/optimizer_steps.py.
//
// RULE(name, (hyperparameters), (buffers), (constants), update)
//
//   hyperparameters   the float64 numbers of this step, in order. They are the fields of `h`.
//   buffers           the optimizer's state, in order. `has_NAME` says whether one is switched on.
//                     One that is off may be computed with, but must not affect the result.
//   constants         are worked out from `h` in float64, and then rounded to T. That matters for
//                     1 - beta: 0.999 in float32 has only four digits of it.
//   update            changes `param` and the buffers, given `grad`.
//
// The including file defines the type T, and this macro, which wraps a loop around the update:
// DEFINE_RULE(name, hyperparameters, constants, buffer count, three buffer names, update).
#include "shared/name_lists.h"

// clang-format off

#define RULE(name, hyperparameters, buffers, constants, ...)                  \
    APPLY(DEFINE_RULE, name, hyperparameters, constants, COUNT_NAMES buffers, \
          THREE_NAMES(unused, buffers), __VA_ARGS__)

// Both propagate NaN.
#define MAXIMUM(x, y) ((x) > (y) || (x) != (x) ? (x) : (y))
#define SIGN(x) ((x) > 0 ? 1 : (x) < 0 ? -1 : (x))

#define ADAM_CONSTANTS \
    beta1 = h->beta1, rest1 = 1 - h->beta1, beta2 = h->beta2, rest2 = 1 - h->beta2, eps = h->eps
#define UPDATE_MOMENTS                        \
    exp_avg = beta1 * exp_avg + rest1 * grad; \
    exp_avg_sq = beta2 * exp_avg_sq + rest2 * grad * grad

RULE(sgd, (lr, momentum, dampening), (velocity),
     (lr = h->lr, momentum = h->momentum, undamped = 1 - h->dampening), {
    velocity = momentum * velocity + undamped * grad;
    T direction = nesterov ? grad + momentum * velocity : velocity;
    param -= lr * (has_velocity ? direction : grad);
})

RULE(adam, (lr, beta1, beta2, eps, correction1, correction2), (exp_avg, exp_avg_sq, max_exp_avg_sq),
     (ADAM_CONSTANTS, step_size = h->lr / h->correction1, scale = 1 / sqrt(h->correction2)), {
    UPDATE_MOMENTS;
    max_exp_avg_sq = MAXIMUM(max_exp_avg_sq, exp_avg_sq);
    T second_moment = has_max_exp_avg_sq ? max_exp_avg_sq : exp_avg_sq;
    param -= step_size * exp_avg / (sqrt(second_moment) * scale + eps);
})

RULE(adamax, (lr, beta1, beta2, eps, correction), (exp_avg, exp_inf),
     (beta1 = h->beta1, rest1 = 1 - h->beta1, beta2 = h->beta2, eps = h->eps,
      step_size = h->lr / h->correction), {
    exp_avg = beta1 * exp_avg + rest1 * grad;
    exp_inf = MAXIMUM(beta2 * exp_inf, fabs(grad) + eps);
    param -= step_size * exp_avg / exp_inf;
})

RULE(nadam, (lr, beta1, beta2, eps, grad_weight, avg_weight, correction), (exp_avg, exp_avg_sq),
     (ADAM_CONSTANTS, grad_step = h->lr * h->grad_weight, avg_step = h->lr * h->avg_weight,
      scale = 1 / sqrt(h->correction)), {
    UPDATE_MOMENTS;
    param -= (grad_step * grad + avg_step * exp_avg) / (sqrt(exp_avg_sq) * scale + eps);
})

RULE(radam, (lr, beta1, beta2, eps, correction, rectifier), (exp_avg, exp_avg_sq),
     (ADAM_CONSTANTS, step_size = h->lr / h->correction, rectifier = h->rectifier), {
    UPDATE_MOMENTS;
    T adaptive = rectifier / (sqrt(exp_avg_sq) + eps);
    param -= step_size * exp_avg * (rectifier != 0 ? adaptive : 1);
})

RULE(adagrad, (lr, eps), (state_sum), (lr = h->lr, eps = h->eps), {
    state_sum += grad * grad;
    param -= lr * grad / (sqrt(state_sum) + eps);
})

RULE(adadelta, (lr, rho, eps), (square_avg, acc_delta),
     (lr = h->lr, rho = h->rho, rest = 1 - h->rho, eps = h->eps), {
    square_avg = rho * square_avg + rest * grad * grad;
    T delta = grad * sqrt(acc_delta + eps) / sqrt(square_avg + eps);
    acc_delta = rho * acc_delta + rest * delta * delta;
    param -= lr * delta;
})

RULE(rmsprop, (lr, alpha, eps, momentum), (square_avg, velocity, grad_avg),
     (lr = h->lr, alpha = h->alpha, rest = 1 - h->alpha, eps = h->eps, momentum = h->momentum), {
    square_avg = alpha * square_avg + rest * grad * grad;
    grad_avg = alpha * grad_avg + rest * grad;
    T update = grad / (sqrt(has_grad_avg ? square_avg - grad_avg * grad_avg : square_avg) + eps);
    velocity = momentum * velocity + update;
    param -= lr * (has_velocity ? velocity : update);
})

// The product of two tiny gradients would underflow, so one of them is replaced by its sign.
RULE(rprop, (eta_minus, eta_plus, min_step, max_step), (prev_grad, step_size),
     (eta_minus = h->eta_minus, eta_plus = h->eta_plus, min_step = h->min_step,
      max_step = h->max_step), {
    T agreement = SIGN(grad) * prev_grad;
    step_size *= agreement > 0 ? eta_plus : agreement < 0 ? eta_minus : 1;
    step_size = step_size < min_step ? min_step : step_size;
    step_size = step_size > max_step ? max_step : step_size;
    prev_grad = agreement < 0 ? 0 : grad;
    param -= SIGN(prev_grad) * step_size;
})

RULE(asgd, (eta, lambd, mu), (average), (eta = h->eta, lambd = h->lambd, mu = h->mu), {
    param -= eta * (lambd * param + grad);
    average = mu == 1 ? param : average + mu * (param - average);
})

// clang-format on
