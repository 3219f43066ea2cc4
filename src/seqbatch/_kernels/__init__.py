"""What our CPU kernels share. The kernels themselves stay with their subjects.

Start at kernel.py. Only code/ is compiled, and only work for several threads imports torch.
"""
