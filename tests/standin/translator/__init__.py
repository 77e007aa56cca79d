"""From a cubin to C, with nothing but the standard library: the driver runs this on any python3."""
