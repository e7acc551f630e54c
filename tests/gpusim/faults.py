class Fault(AssertionError):
    """The kernel does something that would crash a GPU, or leave its result to chance."""


class UnknownInstruction(NotImplementedError):
    """The emulator lacks an instruction, or one of its forms."""
