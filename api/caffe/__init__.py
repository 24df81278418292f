"""Caffe's solver files and its solver, over a torch module."""

from .config import SolverConfig
from .loop import Event
from .reader import parse_solver, read_solver
from .solver import PolicyLR, Solver

__all__ = ["Event", "PolicyLR", "Solver", "SolverConfig", "parse_solver", "read_solver"]
