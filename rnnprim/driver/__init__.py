"""A benchdnn-compatible driver, and the float64 reference that it checks against."""

__all__: list[str] = []
