"""What every part shares, and that is not about batching."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]  # whatever it holds
