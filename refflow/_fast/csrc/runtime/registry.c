// Looks up the exports that were compiled for this CPU's instruction set.
#include "runtime.h"

extern Export first_export[] EXPORT_SECTION_START, end_of_exports[] EXPORT_SECTION_END;

int uses_winograd = true;
void *lapack_routines[LAPACK_ROUTINES][4];
int (*get_lapack_threads)(void);
void (*set_lapack_threads)(int count);

const Export *find_export(const char *isa, const char *name) {
    for (const Export *entry = first_export; entry < end_of_exports; entry++) {
        if (strcmp(entry->name, name) == 0 && strcmp(entry->isa, isa) == 0) return entry;
    }
    return NULL;
}

// The names and the features match INSTRUCTION_SETS in refflow/_fast/units.py.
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
