"""What can be measured at a point, as users write it and as tensors, and the chain rule on it."""

from .algebra import SUMS, Directional, Operator, Operators, Partial, Sum, Term

__all__ = ["SUMS", "Directional", "Operator", "Operators", "Partial", "Sum", "Term"]
