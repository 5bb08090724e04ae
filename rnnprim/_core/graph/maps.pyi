from .steps import NativeStep

OPERATIONS: dict[str, int]
TYPES: dict[str, int]
REGISTERS: int
HELD: int

class Map(NativeStep): ...
class Reduce(NativeStep): ...
class Lookup(NativeStep): ...
