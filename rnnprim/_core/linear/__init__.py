"""The linear recurrences, whose state is a matrix."""
