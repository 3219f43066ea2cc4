"""From audio files to MFCC features. Only `dataset` imports torch."""
