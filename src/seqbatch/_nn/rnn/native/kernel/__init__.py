"""The code that Numba compiles. It trusts its job: launch.py has checked every size."""
