from rnnprim._core.rnn.tape cimport Recording


cdef list trace_of(Recording recording)
