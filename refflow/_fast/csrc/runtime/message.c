// Decoding the messages that refflow/_fast/runtime/message.py writes, and running them.
//
// A message is a row of 64-bit words:
//
//   entry point, variants, dry run, number of tensor parameters, number of attributes, of arrays;
//   for each tensor parameter, its number of arrays, and for each of those:
//     base, offset in bytes, dtype, ndim, the shape, the strides;
//   for each attribute, either -1, an integer and a double; or a count and so many integers.
//
// DTYPE_COUNT is added to the dtype of an array that is conjugated when it is read.
#include <stdlib.h>

#include "arguments.h"

enum { ARRAYS_ON_STACK = 16 };

// Without `bases`, an array's base is an address. With them, it is an index into them, counted from
// 1.
static const int64_t *decode_array(Array *array, const int64_t *words, const uintptr_t *bases) {
    array->data = (char *)(bases ? bases[words[0] - 1] : (uintptr_t)words[0]) + words[1];
    array->dtype = words[2] % DTYPE_COUNT, array->is_conjugate = words[2] >= DTYPE_COUNT;
    array->itemsize = itemsize_of(array->dtype);
    int ndim = array->ndim = words[3];
    if (ndim > MAX_RANK - 2) return NULL;  // Entry points may add two dims.
    words += 4;
    array->numel = 1;
    for (int dim = 0; dim < ndim; dim++) {
        array->numel *= array->shape[dim] = words[dim];
        array->strides[dim] = words[ndim + dim];
    }
    return words + 2 * ndim;
}

static const int64_t *decode_attribute(Attribute *attribute, const int64_t *words) {
    if (words[0] >= 0) {
        *attribute = (Attribute){.count = words[0], .items = words + 1};
        return words + 1 + words[0];
    }
    *attribute = (Attribute){.integer = words[1]};
    memcpy(&attribute->real, &words[2], sizeof(double));
    return words + 3;
}

static Status decode_and_run(const int64_t *words, Array *arrays, const uintptr_t *bases) {
    Entry entry = (Entry)words[0];
    Arguments arguments;
    arguments.variants = (const Export *const *)words[1];
    arguments.dry_run = words[2];
    arguments.may_be_sliced = arguments.allows_integers = false;
    arguments.tensor_count = words[3];
    arguments.attribute_count = words[4];
    if (words[3] > MAX_TENSORS || words[4] > MAX_ATTRIBUTES) return DECLINED;
    words += HEADER_WORDS;
    for (int position = 0; position < arguments.tensor_count; position++) {
        int64_t count = *words++;
        arguments.tensors[position] = (ArrayList){arrays, count};
        for (int64_t i = 0; i < count; i++) {
            if (!(words = decode_array(arrays++, words, bases))) return DECLINED;
        }
    }
    for (int position = 0; position < arguments.attribute_count; position++) {
        words = decode_attribute(&arguments.attributes[position], words);
    }
    return entry(&arguments);
}

static Status run_with_bases(const int64_t *words, const uintptr_t *bases) {
    int64_t count = words[HEADER_WORDS - 1];
    Array few[ARRAYS_ON_STACK];
    Array *arrays = count <= ARRAYS_ON_STACK ? few : malloc(count * sizeof(Array));
    if (!arrays) return OUT_OF_MEMORY;
    Status status = decode_and_run(words, arrays, bases);
    if (arrays != few) free(arrays);
    trim_scratch();
    return status;
}

int run_message(uintptr_t words) { return run_with_bases((const int64_t *)words, NULL); }

int64_t run_program(const uintptr_t *messages, int64_t begin, int64_t end, const uintptr_t *bases) {
    for (int64_t at = begin; at < end; at++) {
        if (run_with_bases((const int64_t *)messages[at], bases) != DONE) return at;
    }
    return end;
}
