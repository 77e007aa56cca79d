"""Apple's GPUs, which scripts ask for and refflow cannot use."""


def is_available() -> bool:
    return False


def is_built() -> bool:
    return False
