import numpy as np
from numpy.typing import NDArray

from rnnprim import Stream

def process(stream: Stream, frames: NDArray[np.float32], out: NDArray[np.float32]) -> None: ...
