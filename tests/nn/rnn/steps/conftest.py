from decoders import kernel_calls  # noqa: F401
