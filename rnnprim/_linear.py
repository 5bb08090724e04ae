"""Pickles of version 1 look for `Linear` here."""

from ._network.linear import Linear as Linear
