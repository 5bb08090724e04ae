"""The parts of `rnnprim.torch` that run on every frame. They import PyTorch, but do not link it."""
