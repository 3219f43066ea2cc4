"""What kernels are written with. It is imported only to compile one, and checks no address."""
