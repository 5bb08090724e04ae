"""The time loops of recurrent layers, forward and backward."""
