"""`python -m rnnprim.onnxruntime` runs a program after `patch()`."""

from ._launcher import main

if __name__ == "__main__":
    main()
