"""The compiled engine: pointers, strides, time loops and threads. Nothing here is public."""
