"""A stand-in for NVIDIA's driver, so that CUDA kernels can be tested without a GPU.

The code under test uses the real `cuda.bindings` and the real NVRTC. `driver/` is a `libcuda.so.1`
that hands each cubin to `translator/`, which turns the PTX inside it into C, and then runs that
with every access to global and shared memory checked. `../with-standin-gpu` puts it in place.

It cannot show speed, races in global memory, faults of ptxas, or last bits: ptxas fuses a multiply
and an add, and the `.approx` instructions are less exact than the C library that computes them
here. It is kinder than a GPU in one way: a kernel's fault is forgotten once it has been reported,
so that one failing test does not fail all that follow.
"""
