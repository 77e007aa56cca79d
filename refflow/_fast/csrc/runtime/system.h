// Everything that differs between Linux and macOS. The rest of the C needs only POSIX.
#pragma once

#include <stdint.h>

// The linker gathers the variables of a section into one array, and names its two ends.
#ifdef __APPLE__
#define IN_EXPORT_SECTION __attribute__((used, section("__DATA,refflow_exports"), aligned(8)))
#define EXPORT_SECTION_START __asm("section$start$__DATA$refflow_exports")
#define EXPORT_SECTION_END __asm("section$end$__DATA$refflow_exports")
#else
#define IN_EXPORT_SECTION __attribute__((used, section("refflow_exports"), aligned(8)))
#define EXPORT_SECTION_START __asm("__start_refflow_exports")
#define EXPORT_SECTION_END __asm("__stop_refflow_exports")
#endif

// The caller includes <sys/mman.h>.
#ifdef __linux__
#define ASK_FOR_HUGE_PAGES(memory, bytes) madvise(memory, bytes, MADV_HUGEPAGE)
#else
#define ASK_FOR_HUGE_PAGES(memory, bytes) ((void)0)
#endif

// glibc has had every elementary function in its vector math library since version 2.35.
#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define HAS_LIBMVEC
#endif

// The size of the last level of the cache, or 0 if it is unknown. The caller includes <unistd.h>.
#ifdef __GLIBC__
#define LAST_CACHE_BYTES() sysconf(_SC_LEVEL3_CACHE_SIZE)
#else
#define LAST_CACHE_BYTES() 0
#endif
