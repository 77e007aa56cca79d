"""The CUDA C++ that `refflow._cuda` compiles at run time. Installed as `refflow.cuda_src`."""
