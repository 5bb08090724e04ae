"""The native steps of a graph, and the program that runs them."""
