// What an entry point is given: the shapes and strides of a primitive's tensors, and its
// attributes.
//
// An entry point plans its own loops from these on every call. It returns DECLINED, before it has
// written anything, for a call that it has no kernel for, and the reference then computes that.
#pragma once

#include "runtime.h"

enum { MAX_RANK = 32, MAX_TENSORS = 16, MAX_ATTRIBUTES = 12 };

typedef struct {
    char *data;
    DType dtype;
    int ndim;
    bool is_conjugate;  // Only a kernel that `takes_conjugates` is given such an operand.
    int64_t itemsize, numel;
    int64_t shape[MAX_RANK], strides[MAX_RANK];  // The strides are in elements.
} Array;

// One parameter of a primitive. An absent tensor has no items, and a list has any number.
typedef struct {
    const Array *items;
    int64_t count;
} ArrayList;

// A number is given both as an integer and as a real. A sequence has `count` items: its ints, with
// nested sequences flattened; a string's bytes; or the strides of a `TensorMeta`.
typedef struct {
    int64_t integer;
    double real;
    const int64_t *items;
    int64_t count;
} Attribute;

typedef struct {
    ArrayList tensors[MAX_TENSORS];  // The results, and then the operands.
    Attribute attributes[MAX_ATTRIBUTES];
    int tensor_count, attribute_count;
    // For each dtype, what the kernel's table entry names for it, such as a pointwise loop, or
    // NULL.
    const Export *const *variants;
    // If set, the entry point only says whether it would decline, and `data` is not valid.
    bool dry_run;
    bool may_be_sliced;    // Whether the entry point may answer TOO_LARGE: see slices.h.
    bool allows_integers;  // Whether integers may be computed as floats, since that is exact.
} Arguments;

typedef Status (*Entry)(const Arguments *arguments);

// Returns the tensor at a position among the results and operands, or NULL if it is absent.
INLINE const Array *tensor(const Arguments *arguments, int position) {
    const ArrayList *list = &arguments->tensors[position];
    return position < arguments->tensor_count && list->count ? list->items : NULL;
}

INLINE int64_t itemsize_of(DType dtype) {
    static const uint8_t sizes[DTYPE_COUNT] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 4, 8, 16};
    return sizes[dtype];
}

INLINE bool is_floating(DType dtype) { return dtype >= FLOAT16 && dtype <= FLOAT64; }
INLINE bool is_complex(DType dtype) { return dtype >= COMPLEX32; }

// The dtype in which arithmetic on a dtype is done.
INLINE DType accumulator(DType dtype) {
    return dtype == FLOAT16 || dtype == BFLOAT16 ? FLOAT32 : dtype == COMPLEX32 ? COMPLEX64 : dtype;
}

// The dtype of at least 32 bits in which a kernel that has no narrower variants computes.
INLINE DType widened_dtype(DType dtype) {
    bool is_narrow = dtype == BOOL || dtype == UINT8 || dtype == INT8 || dtype == INT16;
    return is_narrow ? INT32 : accumulator(dtype);
}

// The narrowest float that holds every value of an integer dtype. Other dtypes stay as they are.
INLINE DType exact_float(DType dtype) {
    return dtype == UINT8 || dtype == INT8 || dtype == INT16 ? FLOAT32
           : dtype == INT32                                  ? FLOAT64
                                                             : dtype;
}

INLINE DType real_part(DType dtype) {
    return dtype == COMPLEX64 ? FLOAT32 : dtype == COMPLEX128 ? FLOAT64 : dtype;
}

// The product of the sizes of the dims from `begin` to just before `end`.
INLINE int64_t count_elements(const Array *array, int begin, int end) {
    int64_t count = 1;
    for (int dim = begin; dim < end; dim++) count *= array->shape[dim];
    return count;
}

// Converts an attribute that lists dims to a bit set.
INLINE uint32_t dim_set(const Attribute *dims) {
    uint32_t set = 0;
    for (int64_t i = 0; i < dims->count; i++) set |= 1u << dims->items[i];
    return set;
}

INLINE bool is_string(const Attribute *attribute, const char *text) {
    int64_t same = 0;
    while (same < attribute->count && attribute->items[same] == text[same] && text[same]) same++;
    return same == attribute->count && !text[same];
}

// The dims of an array, innermost first.
typedef struct {
    int8_t dims[MAX_RANK];
} Order;

INLINE Order row_major(int ndim) {
    Order order = {{0}};
    for (int place = 0; place < ndim; place++) order.dims[place] = ndim - 1 - place;
    return order;
}

// Row-major, except that one dim is innermost. With dim 1, this is channels-last.
INLINE Order with_innermost(int ndim, int dim) {
    Order order = {{dim}};
    for (int other = ndim - 1, place = 1; other >= 0; other--) {
        if (other != dim) order.dims[place++] = other;
    }
    return order;
}

// Returns the dims from the smallest stride to the largest.
INLINE Order memory_order(const Array *array) {
    Order order = {{0}};
    for (int count = 0; count < array->ndim; count++) {
        int dim = array->ndim - 1 - count, place = count;
        for (; place && array->strides[order.dims[place - 1]] > array->strides[dim]; place--) {
            order.dims[place] = order.dims[place - 1];
        }
        order.dims[place] = dim;
    }
    return order;
}

INLINE bool is_dense_in(const Array *array, Order order) {
    int64_t expected = 1;
    for (int place = 0; place < array->ndim; place++) {
        int dim = order.dims[place];
        if (array->shape[dim] != 1 && array->strides[dim] != expected) return false;
        expected *= array->shape[dim];
    }
    return true;
}

INLINE bool is_contiguous(const Array *array) {
    int64_t expected = 1;
    for (int dim = array->ndim - 1; dim >= 0; dim--) {
        if (array->shape[dim] != 1 && array->strides[dim] != expected) return false;
        expected *= array->shape[dim];
    }
    return true;
}

// Copies an array's description. Only the dims that it has are copied.
INLINE void assign(Array *to, const Array *from) {
    memcpy(to, from, offsetof(Array, shape));
    for (int dim = 0; dim < from->ndim; dim++) {
        to->shape[dim] = from->shape[dim], to->strides[dim] = from->strides[dim];
    }
}

// Describes an array of the same shape that is dense in an order, and has no memory yet.
INLINE void make_dense(Array *array, DType dtype, Order order) {
    array->data = NULL, array->dtype = dtype, array->itemsize = itemsize_of(dtype),
    array->numel = 1, array->is_conjugate = false;
    for (int place = 0; place < array->ndim; place++) {
        array->strides[order.dims[place]] = array->numel;
        array->numel *= array->shape[order.dims[place]];
    }
}

// Inserts a dim of size 1. The array must have fewer than MAX_RANK.
INLINE void unsqueeze(Array *array, int dim) {
    for (int moved = array->ndim++; moved > dim; moved--) {
        array->shape[moved] = array->shape[moved - 1];
        array->strides[moved] = array->strides[moved - 1];
    }
    array->shape[dim] = 1, array->strides[dim] = 0;
}

// Makes the two parts of each complex number a last dim. The array must have fewer than MAX_RANK.
INLINE void view_as_real(Array *array) {
    array->dtype = real_part(array->dtype), array->itemsize /= 2, array->numel *= 2;
    for (int dim = 0; dim < array->ndim; dim++) array->strides[dim] *= 2;
    array->shape[array->ndim] = 2, array->strides[array->ndim++] = 1;
}

// Describes a reduction's result with the rank of its operand, whether or not it kept the dims.
INLINE void unsqueeze_reduced(Array *kept, const Array *result, const Array *x, uint32_t dims) {
    assign(kept, result);
    kept->ndim = x->ndim;
    for (int dim = 0, source = 0; dim < x->ndim; dim++) {
        kept->shape[dim] = dims >> dim & 1 ? 1 : x->shape[dim];
        kept->strides[dim] = 0;
        if (kept->shape[dim] == 1) continue;
        while (result->shape[source] == 1) source++;
        kept->strides[dim] = result->strides[source++];
    }
}
