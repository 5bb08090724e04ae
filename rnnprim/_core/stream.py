"""Pickles of version 1 look for `Stream` here."""

from .rnn.stream import Stream as Stream
