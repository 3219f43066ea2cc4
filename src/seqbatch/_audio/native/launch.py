"""The kernel's tables for one set of options, and a call of it on one signal."""

from typing import Any

import numpy as np

from seqbatch._audio.native.job import Job
from seqbatch._audio.options import Framing
from seqbatch._base.arguments import Array
from seqbatch._kernels import arrays
from seqbatch._kernels.arrays import WIDEST, address_of, whole_vectors
from seqbatch._kernels.threads import Worker

# It needs memory for a vector's worth of frames, however short the signal.
FFT_SIZES = frozenset(2**power for power in range(4, 17))


class Launcher:
    """Built once, and then called for many signals, from any thread.

    Args:
        framing: its `nfft` is one of `FFT_SIZES`.
        preemphasis: the factor of each sample that is taken from the next.
        taper: a weight for each sample of a frame, or None.
        filters: a `scipy.sparse.csr_matrix` from a power spectrum to energies, the total last.
        cosines: the matrix from the energies' logarithms to MFCCs, or None for log-mel energies.
    """

    def __init__(
        self,
        framing: Framing,
        preemphasis: float,
        taper: Array | None,
        filters: Any,
        cosines: Array | None,
    ) -> None:
        window = framing.window
        nfft = framing.nfft
        if nfft not in FFT_SIZES or window > nfft:
            raise ValueError(f"The feature kernel cannot take {framing}.")
        self._framing = framing
        self._tables: list[Array] = []
        count = filters.shape[0]
        self._outputs = count - 1 if cosines is None else cosines.shape[1]
        bin_slots = _bin_slots(nfft)
        angles = -2 * np.pi * np.arange(nfft) / nfft
        twiddles = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        job = Job._make([0] * len(Job._fields))._replace(
            window=window,
            hop=framing.hop,
            nfft=nfft,
            filters=count,
            outputs=self._outputs,
            preemphasis=self._keep(preemphasis, np.float64, 1),
            taper=self._keep(taper, np.float32, 1, window),
            twiddles=self._keep(twiddles, np.float32, nfft, 2),
            bin_slots=self._keep(bin_slots, np.int64, nfft // 2 + 1),
            filter_starts=self._keep(filters.indptr, np.int64, count + 1),
            filter_slots=self._keep(bin_slots[filters.indices], np.int64, filters.nnz),
            filter_weights=self._keep(filters.data, np.float32, filters.nnz),
            cosines=self._keep(cosines, np.float32, count, self._outputs),
        )
        self._fixed_fields = job[Job._fields.index("window") :]
        self._buffers = {
            "emphasised": whole_vectors((WIDEST - 1) * min(framing.hop, window) + window + WIDEST),
            "slots": WIDEST * nfft,
            "energies": WIDEST * whole_vectors(count),
            "coefficients": WIDEST * whole_vectors(self._outputs),
            "by_frame": WIDEST * whole_vectors(self._outputs),
        }

    def _keep(self, values: Any, dtype: Any, *shape: int) -> int:
        """The address of a copy that lives as long as this object."""
        if values is None:
            return 0
        table = np.array(np.broadcast_to(values, shape), dtype, order="C")
        self._tables.append(table)
        return address_of(table, dtype, *shape)

    def run(self, worker: Worker, signal: Array) -> Array:
        """The features of a mono signal of any real dtype."""
        samples = len(signal)
        if not samples:
            raise ValueError("The feature kernel needs at least one sample.")
        # float32 holds every 16-bit integer and every smaller float exactly.
        is_float64 = signal.itemsize > (4 if signal.dtype.kind == "f" else 2)
        dtype = np.float64 if is_float64 else np.float32
        if signal.dtype != dtype or not signal.flags.carray:
            signal = np.array(signal, dtype)
        frames = self._framing.count(samples)
        features = arrays.new_result(frames, self._outputs)
        scratch = arrays.Scratch(self._buffers)
        job = (
            address_of(signal, dtype, samples),
            is_float64,
            samples,
            frames,
            address_of(features, np.float32, frames, self._outputs),
            *scratch.addresses.values(),
            *self._fixed_fields,
        )
        worker.run([job])
        return features


def _bin_slots(nfft: int) -> Array:
    """Each frequency's power replaces the real part of its point, in bit-reversed order.

    The highest frequency has no point of its own, and takes the first one's imaginary part.
    """
    points = np.zeros(1, np.int64)
    while len(points) < nfft // 2:
        points = np.concatenate([2 * points, 2 * points + 1])
    return np.append(2 * points, 1)
