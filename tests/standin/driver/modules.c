// Loading modules. The translator turns a cubin into a shared library, which is kept beside the
// driver under the cubin's hash.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

// The caller gives no length, but the table of sections follows all that we need.
static size_t cubin_size(const Elf64_Ehdr *header) {
    return header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
}

static u128 fnv1a(const u8 *bytes, size_t size) {
    const u128 prime = (u128)1 << 88 | 0x13b;
    u128 hash = (u128)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d;
    for (size_t i = 0; i < size; i++) hash = (hash ^ bytes[i]) * prime;
    return hash;
}

// The path of `name` in the folder that holds this driver.
static void beside_driver(char path[PATH_MAX], const char *name) {
    Dl_info driver;
    dladdr(beside_driver, &driver);
    int folder_length = strrchr(driver.dli_fname, '/') - driver.dli_fname;
    snprintf(path, PATH_MAX, "%.*s/%s", folder_length, driver.dli_fname, name);
}

// Have the translator build `library`. If it cannot, it says why on stderr.
static void translate(const void *cubin, size_t size, char *library) {
    FILE *input = tmpfile();
    if (!input) return;
    fwrite(cubin, 1, size, input);
    rewind(input);

    char translator[PATH_MAX];
    beside_driver(translator, "translator");
    char *python = getenv("STANDIN_PYTHON") ?: "python3";
    char *command[] = {python, "-E", "-S", translator, library, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fileno(input), STDIN_FILENO);
    pid_t child;
    int error = posix_spawnp(&child, python, &actions, NULL, command, environ);
    if (error) fprintf(stderr, "stand-in GPU: cannot run %s: %s\n", python, strerror(error));
    while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    posix_spawn_file_actions_destroy(&actions);
    fclose(input);
}

typedef struct {
    const Kernel *kernels;
    int device;
} Module;

Result cuModuleLoadData(Module **module, const void *cubin) {
    IN_CONTEXT();
    if (strncmp(cubin, ELFMAG, SELFMAG)) return ERROR_INVALID_IMAGE;
    size_t size = cubin_size(cubin);
    u128 hash = fnv1a(cubin, size);
    char name[64], library[PATH_MAX];
    snprintf(name, sizeof name, "modules/%016" PRIx64 "%016" PRIx64 ".so", (u64)(hash >> 64),
             (u64)hash);
    beside_driver(library, name);

    if (access(library, F_OK)) translate(cubin, size, library);
    void *handle = dlopen(library, RTLD_NOW);
    const Kernel *kernels = handle ? dlsym(handle, "standin_kernels") : NULL;
    if (!kernels) return ERROR_INVALID_IMAGE;
    if (!(*module = malloc(sizeof **module))) return ERROR_OUT_OF_MEMORY;
    **module = (Module){kernels, standin_device()};
    return SUCCESS;
}

Result cuModuleGetFunction(Function **function, const Module *module, const char *name) {
    IN_CONTEXT();
    if (!module) return ERROR_INVALID_HANDLE;
    for (const Kernel *kernel = module->kernels; kernel->name; kernel++) {
        if (strcmp(kernel->name, name) == 0) {
            if (!(*function = malloc(sizeof **function))) return ERROR_OUT_OF_MEMORY;
            u32 room = USUAL_SHARED_BYTES - kernel->static_shared_bytes;
            **function = (Function){kernel, module->device, room};
            return SUCCESS;
        }
    }
    return ERROR_NOT_FOUND;
}

Result cuFuncSetAttribute(Function *function, int attribute, int value) {
    enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };
    IN_CONTEXT();
    if (!function) return ERROR_INVALID_HANDLE;
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES) return ERROR_NOT_SUPPORTED;
    if (value < 0 || value + function->kernel->static_shared_bytes > MAX_SHARED_BYTES) {
        return ERROR_INVALID_VALUE;
    }
    function->max_dynamic_shared_bytes = value;
    return SUCCESS;
}
