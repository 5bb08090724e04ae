"""Writing files safely, and the safetensors container. Nothing here knows what a network is."""
