"""This file makes the folder a package to pytest, which bounds the life of the lab."""
