"""What runs on a node's host, and the files by which the login node directs it.

These modules need only submitit and the standard library of Python 3.9.
"""
