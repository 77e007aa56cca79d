"""NVIDIA's bindings, played by NumPy, SciPy and torch on copies of the GPU's memory.

They follow our own reading of the interfaces. test_bindings.py holds their signatures to the real
ones, and test_on_gpu.py runs the real libraries.
"""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import scipy.linalg

from refflow._cuda.runtime import driver

TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}


class Memory:
    """An array on the GPU, whose strides count elements."""

    def __init__(self, address, dtype, shape, strides):
        extent = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        self.address, self.span = address, np.empty(extent, dtype)
        self._copy("cuMemcpyDtoHAsync", self.span.ctypes.data, address)
        steps = [step * self.span.itemsize for step in strides]
        self.array = np.ndarray(shape, self.span.dtype, self.span, strides=steps)

    def read(self):
        return self.array.astype("c16" if self.span.dtype.kind == "c" else "f8")

    def write(self, values):
        self.array[...] = values
        self._copy("cuMemcpyHtoDAsync", self.address, self.span.ctypes.data)

    def _copy(self, function, to, source):
        gpu = driver.gpu()
        gpu.call(function, to, source, self.span.nbytes, gpu.stream)
        gpu.call("cuStreamSynchronize", gpu.stream)


def matrix(address, kind, rows, columns=1, leading=0):
    return Memory(address, TYPES.get(kind, kind), (rows, columns), (1, leading))


class Names:
    """An enumeration whose members are their names."""

    def __getattr__(self, name):
        return name


class Mock:
    """`error` is raised by every computation. With `is_coarse`, float32 factors become TF32."""

    def __init__(self):
        self.calls, self.handles, self.stream = 0, 0, None
        self.error, self.is_coarse, self.objects = None, False, [None]

    def create(self):
        self.handles += 1
        return self.new()

    def new(self, **fields):
        self.objects.append(SimpleNamespace(**fields))
        return len(self.objects) - 1

    def set_stream(self, handle, stream_id):
        self.stream = stream_id

    def count_call(self):
        self.calls += 1
        if self.error:
            raise self.error

    def factor(self, memory, is_tf32):
        values = memory.array.copy()
        if values.dtype == np.float32 and (is_tf32 or self.is_coarse):
            values.view("u4")[...] &= 0xFFFFE000
        return values.astype("f8")


class CublasLt(Mock):
    MatmulDescAttribute = MatrixLayoutAttribute = MatmulPreferenceAttribute = Names()
    Epilogue, ReductionScheme = SimpleNamespace(BIAS=4), SimpleNamespace(COMPUTE_TYPE=2)

    def MatmulHeuristicResult(self, size):
        return SimpleNamespace(ptr=1, workspace_size=64)

    def matmul_desc_create(self, compute_type, scale_type):
        return self.new(compute=compute_type, scale=scale_type, EPILOGUE=1)

    def matrix_layout_create(self, type, rows, cols, ld):
        assert ld >= rows
        return self.new(kind=type, shape=(rows, cols), ld=ld, BATCH_COUNT=1, STRIDED_BATCH_OFFSET=0)

    def matmul_preference_create(self):
        return self.new()

    def _set(self, descriptor, attribute, address, size):
        value = int.from_bytes(ctypes.string_at(address, size), "little")
        setattr(self.objects[descriptor], attribute, value)

    def _destroy(self, descriptor):
        self.objects[descriptor] = None

    matmul_desc_set_attribute = matrix_layout_set_attribute = _set
    matmul_preference_set_attribute = _set
    matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = _destroy

    def matmul_algo_get_heuristic(
        self, light_handle, operation_desc, adesc, bdesc, cdesc, ddesc, preference,
        requested_algo_count, heuristic_results_array, return_algo_count,
    ):  # fmt: skip
        ctypes.c_int.from_address(return_algo_count).value = 1

    def matmul(
        self, light_handle, compute_desc, alpha, a, adesc, b, bdesc, beta, c, cdesc, d, ddesc, algo,
        workspace, workspace_size_in_bytes, stream,
    ):  # fmt: skip
        self.count_call()
        self.stream, how = stream, self.objects[compute_desc]
        number = ctypes.c_double if how.scale == 1 else ctypes.c_float
        assert [number.from_address(each).value for each in (alpha, beta)] == [1, 0]
        Memory(workspace, "u1", [workspace_size_in_bytes], [1])

        def stack(address, descriptor):
            x = self.objects[descriptor]
            strides = x.STRIDED_BATCH_OFFSET, 1, x.ld
            return Memory(address, TYPES[x.kind], (x.BATCH_COUNT, *x.shape), strides)

        left, right = (self.factor(stack(*x), how.compute == 77) for x in ((a, adesc), (b, bdesc)))
        product = (left.mT if how.TRANSA else left) @ (right.mT if how.TRANSB else right)
        if how.EPILOGUE == self.Epilogue.BIAS:
            product += matrix(how.BIAS_POINTER, self.objects[ddesc].kind, product.shape[1]).read()
        stack(d, ddesc).write(product)


class Cudnn(Mock):
    heur_mode = numerical_note = Names()
    data_type = SimpleNamespace(FLOAT="f4", DOUBLE="f8", HALF="f2", BFLOAT16=ml_dtypes.bfloat16)
    create_handle = Mock.create
    fuses = True

    def pygraph(self, io_data_type, intermediate_data_type, compute_data_type, handle):
        return Graph(self)


class GraphTensor:
    def __init__(self, compute=None):
        self.compute, self.fields = compute, {}

    def __getattr__(self, setter):
        return lambda value: self.fields.update({setter.removeprefix("set_"): value}) or self

    def at(self, pointers):
        fields = self.fields
        return Memory(pointers[fields["uid"]], fields["data_type"], fields["dim"], fields["stride"])


class Graph:
    def __init__(self, mock):
        import torch

        self.mock, self.torch, self.made, self.barred, self.is_fused = mock, torch, [], [], False

    def tensor(self, dim, stride, data_type, uid):
        def read(pointers):
            is_tf32 = bool(self.barred) and "TENSOR_CORE" not in self.barred
            return self.torch.from_numpy(self.mock.factor(made.at(pointers), is_tf32))

        made = GraphTensor(read)
        return made.set_dim(dim).set_stride(stride).set_data_type(data_type).set_uid(uid)

    def _node(self, function, *operands):
        made = GraphTensor(
            lambda at: function(made.fields.get("dim"), *(x.compute(at) for x in operands))
        )
        self.made.append(made)
        return made

    def _convolution(self, space, prefix, suffix, shapes, padding, stride, dilation):
        """`shapes` are those of the image and the weight."""
        function = getattr(space, f"{prefix}{len(padding)}d{suffix}")
        options = stride, padding, dilation, shapes[0][1] // shapes[1][1]
        return lambda *operands: function(*operands, *options)

    def conv_fprop(self, image, weight, **window):
        def compute(_, x, w):
            return self._convolution(self.torch, "conv", "", (x.shape, w.shape), **window)(
                x, w, None
            )

        return self._node(compute, image, weight)

    def conv_dgrad(self, loss, filter, **window):
        def compute(dim, y, w):
            grad = self.torch.nn.grad
            return self._convolution(grad, "conv", "_input", (dim, w.shape), **window)(dim, w, y)

        return self._node(compute, loss, filter)

    def conv_wgrad(self, image, loss, **window):
        def compute(dim, x, y):
            grad = self.torch.nn.grad
            return self._convolution(grad, "conv", "_weight", (x.shape, dim), **window)(x, dim, y)

        return self._node(compute, image, loss)

    def bias(self, input, bias):
        self.is_fused = True
        return self._node(lambda _, y, b: y + b, input, bias)

    def _attend(self, q, k, v, attn_scale, use_causal_mask):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * attn_scale
        if use_causal_mask:
            scores = scores + self.torch.full_like(scores, -np.inf).triu(1)
        return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)

    def sdpa(self, q, k, v, generate_stats, **options):
        return [
            self._node(lambda _, *x, at=at: self._attend(*x, **options)[at], q, k, v)
            for at in range(2)
        ]

    def sdpa_backward(self, q, k, v, o, dO, stats, **options):
        def gradients(y, grad, logs, *inputs):
            expected = self._attend(*(x.requires_grad_() for x in inputs), **options)
            assert (y - expected[0]).abs().max() < 0.1 and (logs - expected[1]).abs().max() < 1e-3
            return self.torch.autograd.grad(expected[0], inputs, grad)

        return [
            self._node(lambda _, *x, at=at: gradients(*x)[at], o, dO, stats, q, k, v)
            for at in range(3)
        ]

    def deselect_numeric_notes(self, notes):
        self.barred = notes

    def check_support(self):
        if self.is_fused and not self.mock.fuses:
            raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")

    def _nothing(self, *options):
        pass

    validate = build_operation_graph = create_execution_plans = build_plans = _nothing
    deselect_workspace_greater_than = _nothing

    def get_workspace_size(self):
        return 0

    def execute(self, tensor_dict, workspace, handle):
        self.mock.count_call()
        for made in self.made:
            if made.fields.get("output"):
                made.at(tensor_dict).write(made.compute(tensor_dict).numpy())


class CusolverDn(Mock):
    def __getattr__(self, name):
        if not name.endswith("_buffer_size"):
            raise AttributeError(name)
        return lambda *arguments: self.calls_for_sizes(name, arguments)

    def calls_for_sizes(self, name, arguments):
        self.objects.append((name, len(arguments)))
        return (16, 8) if name.startswith("x") else 4

    def _lapack(self, name, info, *arguments, **options):
        self.count_call()
        *results, status = getattr(scipy.linalg.lapack, f"d{name}")(*arguments, **options)
        matrix(info, "i4", 1).write(status)
        return results

    def xpotrf(self, handle, params, uplo, n, data_type_a, a, lda, compute_type, *rest):
        a = matrix(a, data_type_a, n, n, lda)
        a.write(self._lapack("potrf", rest[4], a.read(), lower=uplo == 0, clean=False)[0])

    def xgetrf(self, handle, params, m, n, data_type_a, a, lda, ipiv, compute_type, *rest):
        a = matrix(a, data_type_a, m, n, lda)
        packed, pivots = self._lapack("getrf", rest[4], a.read())
        a.write(packed)
        matrix(ipiv, "i8", min(m, n)).write(pivots[:, None] + 1)

    def xgetrs(
        self, handle, params, trans, n, nrhs, data_type_a, a, lda, ipiv, data_type_b, b, ldb, info
    ):
        a, b = matrix(a, data_type_a, n, n, lda), matrix(b, data_type_b, n, nrhs, ldb)
        pivots = matrix(ipiv, "i8", n).array[:, 0] - 1
        b.write(self._lapack("getrs", info, a.read(), pivots, b.read(), trans=trans)[0])

    def xsyevd(
        self, handle, params, jobz, uplo, n, data_type_a, a, lda, data_type_w, w, compute_type,
        *rest,
    ):  # fmt: skip
        a = matrix(a, data_type_a, n, n, lda)
        values, vectors = self._lapack("syevd", rest[4], a.read(), jobz, lower=uplo == 0)
        a.write(vectors)
        matrix(w, data_type_w, n).write(values[:, None])

    def xgesvd(
        self, handle, params, jobu, jobvt, m, n, data_type_a, a, lda, data_type_s, s, data_type_u,
        u, ldu, data_type_vt, vt, ldvt, compute_type, *rest,
    ):  # fmt: skip
        assert m >= n and jobu == jobvt
        a = matrix(a, data_type_a, m, n, lda).read()
        left, values, right = self._lapack("gesdd", rest[4], a, full_matrices=chr(jobu) == "A")
        matrix(s, data_type_s, n).write(values[:, None])
        if chr(jobu) != "N":
            matrix(u, data_type_u, *left.shape, ldu).write(left)
            matrix(vt, data_type_vt, n, n, ldvt).write(right)

    def xgeqrf(
        self, handle, params, m, n, data_type_a, a, lda, data_type_tau, tau, compute_type, *rest
    ):
        a = matrix(a, data_type_a, m, n, lda)
        packed, factors, _ = self._lapack("geqrf", rest[4], a.read())
        a.write(packed)
        matrix(tau, data_type_tau, len(factors)).write(factors[:, None])

    def dorgqr(self, handle, m, n, k, a, lda, tau, work, lwork, info, *, kind=1):
        a, factors = matrix(a, kind, m, n, lda), matrix(tau, kind, k).read()[:, 0]
        a.write(self._lapack("orgqr", info, a.read(), factors)[0])

    def sorgqr(self, handle, m, n, k, a, lda, tau, work, lwork, info):
        self.dorgqr(handle, m, n, k, a, lda, tau, work, lwork, info, kind=0)


class Cufft(Mock):
    def destroy(self, plan):
        self.objects[plan] = None

    def set_auto_allocation(self, plan, auto_allocate):
        assert not auto_allocate

    def set_stream(self, plan, stream):
        self.stream = stream

    def set_work_area(self, plan, work_area):
        self.objects[plan].work_area = work_area

    def xt_make_plan_many(
        self, plan, rank, n, inembed, istride, idist, inputtype, onembed, ostride, odist,
        outputtype, batch, executiontype,
    ):  # fmt: skip
        assert rank == len(n) and not inembed and not onembed and executiontype in (4, 5)
        vars(self.objects[plan]).update(shape=(batch, *n), types=(inputtype, outputtype))
        return 32

    def xt_exec(self, plan, input, output, direction):
        self.count_call()
        how = self.objects[plan]
        whole, axes = how.shape, tuple(range(1, len(how.shape)))
        half = (*whole[:-1], whole[-1] // 2 + 1)
        is_real = [kind < 4 for kind in how.types]
        source, target = (
            Memory(address, TYPES[kind], shape, [x // 8 for x in np.empty(shape).strides])
            for address, kind, shape in zip(
                (input, output),
                how.types,
                [half if x else whole for x in is_real[::-1]],
                strict=True,
            )
        )
        x = source.read()
        assert how.work_area
        if is_real[1]:
            assert not x[..., 0].imag.any() and (whole[-1] % 2 or not x[..., -1].imag.any())
            target.write(np.fft.irfftn(x, whole[1:], axes, norm="forward"))
            source.write(np.nan)
        elif is_real[0]:
            target.write(np.fft.rfftn(x, axes=axes))
        else:
            target.write(
                np.fft.ifftn(x, axes=axes, norm="forward")
                if direction == 1
                else np.fft.fftn(x, axes=axes)
            )
