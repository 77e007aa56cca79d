"""What ptxas says of a kernel's use of registers."""

from refflow._cuda.runtime import compiler


def ptxas_log(source, architecture):
    """A real driver keeps a cache of NVRTC's work, and a hit in it would leave the log empty."""
    options = [*compiler.OPTIONS, f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    return compiler.compile_with_log(source, options)[1]
