"""The built-in test, which is a program of its own and needs only the driver's libcuda."""
