"""`Padded`: the type, its axes and its layout on the host; moving it, and packing it."""
