"""Pickles of version 1 look for `Gradients` here."""

from ._network.training import Gradients as Gradients
