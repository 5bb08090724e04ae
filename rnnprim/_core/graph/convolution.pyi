from .steps import NativeStep

WAYS: dict[str, int]

class Convolution(NativeStep): ...
