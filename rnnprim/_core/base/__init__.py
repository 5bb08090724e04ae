"""Memory, threads, arrays and the table of ISAs: what all the native code stands on."""
