"""Acquisition functions for evaluations that return derivatives. Stock ones need no adapter."""

from .directions import most_uncertain_direction
from .lookahead import qDerivativeKnowledgeGradient, qDerivativeVarianceReduction

__all__ = [
    "most_uncertain_direction",
    "qDerivativeKnowledgeGradient",
    "qDerivativeVarianceReduction",
]
