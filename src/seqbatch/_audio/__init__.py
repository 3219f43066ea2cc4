"""From audio files to waveforms and features. Only `dataset` imports torch."""
