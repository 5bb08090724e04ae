# The module serves `cimport`, and has nothing for Python to call.
__all__: list[str] = []
