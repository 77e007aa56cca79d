// Finding a kernel for this CPU, and running a plan.
#include "runtime.h"

extern Export __start_refflow_exports[], __stop_refflow_exports[];

int uses_winograd = true;

const Export *find_export(const char *isa, const char *name) {
    for (const Export *entry = __start_refflow_exports; entry < __stop_refflow_exports; entry++) {
        if (strcmp(entry->name, name) == 0 && strcmp(entry->isa, isa) == 0) return entry;
    }
    return NULL;
}

// The names and the features match INSTRUCTION_SETS in setup.py.
const char *supported_isas(void) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __builtin_cpu_supports("f16c");
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx2) return avx512 ? "baseline avx2 avx512" : "baseline avx2";
#endif
    return "baseline";
}

static Status start(uintptr_t plan, char *const *data) {
    Kernel kernel = *(const Kernel *)plan;
    return kernel((const void *)plan, data);
}

// Plain integers are the cheapest arguments that cffi has, hence one entry point per count.
// Up to the fourth, an address that is not given is NULL.

Status run2(uintptr_t plan, uintptr_t first, uintptr_t second) {
    return run4(plan, first, second, 0, 0);
}

Status run3(uintptr_t plan, uintptr_t first, uintptr_t second, uintptr_t third) {
    return run4(plan, first, second, third, 0);
}

Status run4(uintptr_t plan, uintptr_t first, uintptr_t second, uintptr_t third, uintptr_t fourth) {
    char *data[] = {(char *)first, (char *)second, (char *)third, (char *)fourth};
    return start(plan, data);
}

Status run(uintptr_t plan, const uintptr_t *addresses) {
    return start(plan, (char *const *)addresses);
}
