"""Packed weights, reorders, and products of whole matrices."""
